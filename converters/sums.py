"""The sum that converters use where it may run over several axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax import Array, lax

from torch2xla.converters.context import Context

# The most terms that one sum over several axes takes on the CPU.
MAX_TERMS = 256


def summed(ctx: Context, x: Array, axes: Sequence[int]) -> Array:
    """XLA's CPU sum over several axes adds up to 32 terms per axis in one long chain, which is slow
    and loses digits. So the inner axes are summed first, behind a barrier that keeps them apart."""
    left = sorted(axes)
    if ctx.platform == "cpu" and all(isinstance(x.shape[axis], int) for axis in left):
        while len(left) > 1 and math.prod(x.shape[axis] for axis in left) > MAX_TERMS:
            inner = [left.pop()]
            while math.prod(x.shape[axis] for axis in (left[-1], *inner)) <= MAX_TERMS:
                inner.insert(0, left.pop())
            x = lax.optimization_barrier(lax.reduce_sum(x, inner))
    return lax.reduce_sum(x, left)
