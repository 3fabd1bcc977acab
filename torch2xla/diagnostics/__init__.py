"""Finds out why a model is slow, or why its answers differ."""

from torch2xla.diagnostics.explanation import explain

__all__ = ["explain"]
