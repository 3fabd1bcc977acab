"""Makes one program serve many sizes, with exactly the results of each."""
