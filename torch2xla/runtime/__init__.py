"""Compiles and runs programs. This is the only place where tensors and arrays meet."""
