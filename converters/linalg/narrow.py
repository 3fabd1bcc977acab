"""One row times a float16 or integer weight, on the CPU, with no wide copy of the weight.

Such a product takes as long as reading the weight does. XLA's own kernels for it are slow, or widen
the whole weight first. A sum of slices becomes one vectorised loop that widens as it reads.
That fails for bfloat16, which XLA widens whole in order to slice it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.dtypes import cast

# More slices leave less to add up afterwards, and take longer to compile.
MAX_SLICES = 32
VECTOR = 16
MIN_WEIGHT_SIZE = 2**15


def slice_width(shape: tuple[Any, ...], group: int = VECTOR) -> int | None:
    """For a weight of this shape, in which `group` neighbours share a scale."""
    if not all(isinstance(n, int) for n in shape) or shape[0] * shape[1] < MIN_WEIGHT_SIZE:
        return None
    widths = (shape[1] // count for count in range(MAX_SLICES, 3, -1) if shape[1] % count == 0)
    return next((n for n in widths if n % VECTOR == 0 and (n % group == 0 or group % n == 0)), None)


# Compiling each shape's slices once spares a deep model most of its lowering.
@partial(jax.jit, static_argnames="width")
def row_by_weight(
    row: Array, weight: Array, zero: Array | None, scale: Array | None, width: int
) -> Array:
    """`row @ ((weight - zero) * scale).T`. Those two have a column for each group of inputs."""
    # In a decode loop, XLA would otherwise widen the weight once before it, and keep that copy.
    row, weight = lax.optimization_barrier((row, weight))
    row = cast(row, np.float32)

    def term(start: int) -> Array:
        part = lax.slice_in_dim(weight, start, start + width, axis=1)
        if scale is not None:
            part = _dequantized(part, zero, scale, partial(_columns, start, width, weight.shape[1]))
        return cast(part, np.float32) * lax.slice_in_dim(row, start, start + width, axis=1)

    terms = lax.optimization_barrier(reduce(lax.add, map(term, range(0, row.shape[1], width))))
    # XLA's own sum would take one entry at a time.
    return lax.dot(terms, lax.optimization_barrier(jnp.ones(width, np.float32)))[None]


def _dequantized(
    part: Array, zero: Array | None, scale: Array, columns: Callable[[Array], Array]
) -> Array:
    """Rounded at each step, as eager does in 16 bits."""
    part = cast(part, scale.dtype)
    return (part if zero is None else part - columns(zero)) * columns(scale)


def _columns(start: int, width: int, depth: int, per_group: Array) -> Array:
    size = depth // per_group.shape[1]
    own = per_group[:, start // size : (start + width - 1) // size + 1]
    return own if own.shape[1] == 1 else jnp.repeat(own, size, 1)
