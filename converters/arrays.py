"""Small array helpers with torch's conventions, shared by the converter families."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.dtypes import cast, is_float, jax_dtype
from torch2xla.graph.spec import Size


def axis_of(x: Array, dim: int) -> int:
    """`dim` counted from the front. torch lets a 0-d tensor pass as having one dimension."""
    return dim % max(x.ndim, 1)


def axes_of(x: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that a reduction over `dims` covers. None and [] mean all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    if not dims or x.ndim == 0:
        return tuple(range(x.ndim))
    return tuple(sorted(d % x.ndim for d in dims))


def at_least_1d(x: Array) -> Array:
    return x if x.ndim else lax.reshape(x, (1,))


def is_empty(x: Any) -> bool:
    return any(size == 0 for size in x.shape)


def resized(shape: Sequence[Size], axis: int, size: Size) -> tuple[Size, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast(x: Array, shape: Sequence[Size]) -> Array:
    if x.shape == tuple(shape):
        return x
    return lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def along(vector: Array, shape: Sequence[Size], axis: int) -> Array:
    return lax.broadcast_in_dim(vector, shape, (axis,))


def ranked(*arrays: Array) -> list[Array]:
    """The arrays at one rank, which is all the broadcasting that lax's elementwise ops need."""
    rank = max(x.ndim for x in arrays)
    return [x if x.ndim == 0 else broadcast(x, (1,) * (rank - x.ndim) + x.shape) for x in arrays]


def where(condition: Array, a: Any, b: Any) -> Array:
    """`jnp.where` for operands of one dtype, either of which may be a Python number."""
    dtype = b.dtype if isinstance(a, (int, float, complex)) else a.dtype
    a, b = cast(a, dtype), cast(b, dtype)
    shape = lax.broadcast_shapes(condition.shape, a.shape, b.shape)
    return lax.select(broadcast(condition, shape), broadcast(a, shape), broadcast(b, shape))


def full(like: Any, value: Any) -> Array:
    """`value` in the shape and dtype of an array or of `ctx.out`."""
    return broadcast(cast(value, like.dtype), like.shape)


def positions(shape: Sequence[Size], axis: int) -> Array:
    """Each element's index along `axis`, in 32 bits where that is enough."""
    return lax.broadcasted_iota(index_dtype(shape[axis]), tuple(shape), axis)


def index_dtype(size: Size) -> np.dtype:
    return jax_dtype(torch.int64 if isinstance(size, int) and size >= 2**31 else torch.int32)


def lowest(dtype: np.dtype) -> Any:
    if dtype == np.bool_:
        return False
    return -np.inf if is_float(dtype) else int(np.iinfo(dtype).min)


def highest(dtype: np.dtype) -> Any:
    if dtype == np.bool_:
        return True
    return np.inf if is_float(dtype) else int(np.iinfo(dtype).max)


def is_traced(number: Any) -> bool:
    """Whether a `dynamic` argument arrived as an array."""
    return isinstance(number, (Array, np.ndarray))
