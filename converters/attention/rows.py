"""A loop over blocks of query rows, each of which meets every key."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import along, resized, where
from torch2xla.converters.dtypes import cast, widen, widened

_MULTIPLE = 8


class Block(NamedTuple):
    start: Any
    size: Any
    # The rows before this one were in the block before too. None if no two blocks overlap.
    first_new: Any = None

    @property
    def positions(self) -> Array:
        return lax.iota(np.int32, self.size) + self.start

    def of(self, x: Array, axis: int = 2) -> Array:
        """An axis of one entry is broadcast, and stays."""
        if x.shape[axis] in (1, self.size):
            return x
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis % x.ndim)

    def once(self, rows: Array) -> Array:
        """With zeros for the rows that another block adds to the sums."""
        if self.first_new is None:
            return rows
        return where(along(self.positions >= self.first_new, rows.shape, 2), rows, 0)


def is_long(length: Any, limit: int | None) -> bool:
    return limit is not None and isinstance(length, int) and length > limit


def over_rows(body: Callable[[Block], tuple[Any, Any]], query: Array, limit: int | None) -> Any:
    """`body` gives arrays to be joined along axis 2, and arrays to be added up.

    `limit` is a multiple of eight. The last block starts early if it would not fit.
    """
    length = query.shape[2]
    if limit is None or not is_long(length, limit):
        return body(Block(0, length))
    count = -(-length // limit)
    size = -(-length // (count * _MULTIPLE)) * _MULTIPLE

    # Under jax.grad, the loop would otherwise keep every block's scores.
    @partial(jax.checkpoint, prevent_cse=False)
    def at(index: Array) -> Any:
        start = lax.min(index * size, np.int32(length - size))
        return start, body(Block(start, size, index * size if count * size > length else None))

    def step(index: Array, carry: Any) -> Any:
        # From the end, so that a row in two blocks keeps the result of the one that counts it.
        start, (rows, terms) = at(cast(count - 1 - index, np.int32))
        place = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=2)
        return (
            jax.tree.map(place, carry[0], rows),
            jax.tree.map(lambda total, x: where(index > 0, total, 0) + widen(x), carry[1], terms),
        )

    # Not zeros, which XLA would make for all layers at once, as the program starts.
    anything = lax.stop_gradient(query)[(slice(1),) * query.ndim].sum()
    rows, terms = jax.eval_shape(at, np.int32(0))[1]
    first = (
        jax.tree.map(lambda x: jnp.full(resized(x.shape, 2, length), anything, x.dtype), rows),
        jax.tree.map(lambda x: jnp.full(x.shape, anything, widened(x.dtype)), terms),
    )
    return lax.fori_loop(0, count, step, first)
