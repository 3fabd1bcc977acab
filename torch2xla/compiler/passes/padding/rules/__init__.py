"""Padding rules by family. Junk flows freely unless an op mixes entries along its dimension."""

from torch2xla.compiler.passes.padding.rules import (
    indexing,
    layers,
    linalg,
    pointwise,
    reductions,
    shapes,
    spatial,
)

__all__ = ["indexing", "layers", "linalg", "pointwise", "reductions", "shapes", "spatial"]
