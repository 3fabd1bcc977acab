"""Compiles for a GPU that is not here, to learn whether a model would fit."""

from torch2xla.tools.planning.api import plan

__all__ = ["plan"]
