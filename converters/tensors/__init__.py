"""Ops that make, copy or rearrange whole tensors."""
