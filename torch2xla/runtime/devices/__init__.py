"""Which devices run a program, and the copies to and from them."""
