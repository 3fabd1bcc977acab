"""Joins compiled forward and backward graphs to torch's autograd."""
