"""Reductions over consecutive runs of a dimension."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import axis_of, broadcast, full, is_empty, positions, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.registry import aten, converter

_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "max": -np.inf, "min": np.inf}
_UPDATES = {"sum": "add", "mean": "add", "prod": "multiply", "max": "max", "min": "min"}


class _Segments:
    """Which segment each element along `axis` is in. Elements outside all are in one too many."""

    def __init__(self, data: Array, lengths: Array | None, offsets: Any, axis: int) -> None:
        if lengths is not None:
            offsets = jnp.cumulative_sum(lengths, axis=axis, include_initial=True)
        lengths = jnp.diff(offsets)
        self.lengths = lax.expand_dims(lengths, range(axis + 1, data.ndim))
        shape = data.shape[: axis + 1]
        search = jnp.vectorize(
            lambda ends, at: jnp.searchsorted(ends, at, side="right"), signature="(n),(m)->(m)"
        )
        ids = search(offsets, cast(positions(shape, axis), offsets.dtype)) - 1
        ids = where(ids < 0, cast(lengths.shape[-1], ids.dtype), ids)
        self._at = (*(positions(shape, d) for d in range(axis)), ids)

    def combine(self, start: Array, values: Array, how: str) -> Array:
        return getattr(start.at[self._at], _UPDATES[how])(values, mode="drop")

    def spread(self, values: Array) -> Array:
        return values.at[self._at].get(mode="fill", fill_value=0)


@converter(aten.segment_reduce.default)
def segment_reduce(
    ctx: Context,
    data: Array,
    how: str,
    *,
    lengths: Array | None,
    indices: None,
    offsets: Array | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> Array:
    axis, how, data = axis_of(data, axis), how.removeprefix("a"), widen(data)
    if lengths is not None and not unsafe:
        ctx.check(lengths >= 0, RuntimeError, "lengths contains negative value!")
        message = "segment_reduce(): Expected all rows of lengths along axis to sum to data.size"
        ctx.check(lengths.sum(-1) == data.shape[axis], RuntimeError, message)
    start = _IDENTITIES[how] if initial is None else initial
    segments = _Segments(data, lengths, offsets, axis)
    result = segments.combine(jnp.full(ctx.out.shape, start, data.dtype), data, how)
    if how == "mean":
        result = where(
            segments.lengths == 0,
            np.nan if initial is None else initial,
            result / cast(segments.lengths, data.dtype),
        )
    return cast(result, ctx.out.dtype)


@converter(aten._segment_reduce_backward.default)
def segment_reduce_backward(
    ctx: Context,
    grad: Array,
    output: Array,
    data: Array,
    how: str,
    *,
    lengths: Array | None,
    offsets: Array | None,
    axis: int,
    initial: float | None,
) -> Array:
    if is_empty(data) or is_empty(grad):
        return full(data, 0)
    how, segments = how.removeprefix("a"), _Segments(data, lengths, offsets, axis_of(data, axis))
    grad, output, data = widen(grad), widen(output), widen(data)

    def count(chosen: Array) -> Array:
        return segments.spread(segments.combine(full(grad, 0), cast(chosen, grad.dtype), "sum"))

    if how == "mean":
        grad = grad / cast(broadcast(segments.lengths, grad.shape), grad.dtype)
    result = segments.spread(grad)
    if how in ("max", "min"):
        wins = (data == segments.spread(output)) | (data != data)
        # torch shares a gradient among ties only when it is positive.
        result = where(wins, where(result > 0, result / count(wins), result), 0)
    if how == "prod":
        factors = where(data == 0, 1, data)
        product = segments.combine(full(grad, 1 if initial is None else initial), factors, how)
        other_zeros = count(data == 0) > cast(data == 0, grad.dtype)
        result = where(other_zeros, 0, result * segments.spread(product) / factors)
    return cast(result, ctx.out.dtype)
