"""Runs PyTorch's own operator and module databases through the backend."""
