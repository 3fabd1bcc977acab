"""Which program serves a call of given sizes."""
