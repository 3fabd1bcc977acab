"""Finds out why a model is slow, why its answers differ, or whether it fits a GPU."""

from torch2xla.diagnostics.explanation import explain
from torch2xla.diagnostics.planning import plan

__all__ = ["explain", "plan"]
