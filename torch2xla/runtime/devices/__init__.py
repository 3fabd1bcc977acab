"""Copies to and from devices, and CUDA's streams."""
