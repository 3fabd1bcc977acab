"""Compiles for a GPU that is not here, to learn whether a model would fit."""

from torch2xla.diagnostics.planning.api import plan

__all__ = ["plan"]
