"""Sorting and order statistics. NaN counts as the greatest value."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import at_least_1d, axis_of, full, is_empty, positions, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, is_float, widen
from torch2xla.converters.registry import aten, converter


def sort_with_positions(x: Array, axis: int, descending: bool = False) -> tuple[Array, Array]:
    """A stable sort, and where each sorted element came from."""
    operands = [x, positions(x.shape, axis)]
    if descending:
        operands = [lax.rev(a, [axis]) for a in operands]
    values, at = lax.sort(tuple(operands), axis, is_stable=True, num_keys=1)
    return (lax.rev(values, [axis]), lax.rev(at, [axis])) if descending else (values, at)


def _pair(ctx: Context, values: Array, at: Array) -> tuple[Array, Array]:
    shape = ctx.out[0].shape
    return values.reshape(shape), cast(at, ctx.out[1].dtype).reshape(shape)


def _take(x: Array, at: Array, axis: int) -> Array:
    return jnp.take_along_axis(x, at, axis, mode="promise_in_bounds")


@converter(aten.sort.default, aten.sort.stable)
def sort(
    ctx: Context, x: Array, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> tuple[Array, Array]:
    return _pair(ctx, *sort_with_positions(at_least_1d(x), axis_of(x, dim), descending))


@converter(aten.topk.default)
def topk(
    ctx: Context, x: Array, k: int, dim: int, largest: bool, sorted: bool
) -> tuple[Array, Array]:
    if is_empty(ctx.out[0]):
        return full(ctx.out[0], 0), full(ctx.out[1], 0)
    if x.ndim == 0:
        return x, full(ctx.out[1], 0)
    rows = jnp.moveaxis(x, dim, -1)
    if is_float(x.dtype):
        # XLA's fast kernel is for float32, and it orders a NaN by its sign bit.
        keys = widen(lax.stop_gradient(rows))
        keys = where(keys != keys, np.nan if largest else -np.nan, keys if largest else -keys)
    else:
        keys = rows if largest else ~rows
    at = lax.top_k(keys, k)[1]
    return _pair(ctx, jnp.moveaxis(_take(rows, at, -1), -1, dim), jnp.moveaxis(at, -1, dim))


@converter(aten.kthvalue.default)
def kthvalue(ctx: Context, x: Array, k: int, dim: int, keepdim: bool) -> tuple[Array, Array]:
    axis = axis_of(x, dim)
    values, at = sort_with_positions(at_least_1d(x), axis)
    return _pair(ctx, lax.index_in_dim(values, k - 1, axis), lax.index_in_dim(at, k - 1, axis))


def _median(ctx: Context, x: Array, axis: int, skip_nan: bool) -> tuple[Array, Array]:
    values, at = sort_with_positions(x, axis)
    numbers = jnp.sum(ctx.real.only(x == x, [axis], False), axis, keepdims=True, dtype=at.dtype)
    # torch takes the lower of two middle values, or else the first NaN.
    rank = jnp.maximum(numbers - 1, 0) // 2
    if not skip_nan:
        rank = where(numbers < ctx.real.count(x.shape, [axis]), numbers, rank)
    return _take(values, rank, axis), _take(at, rank, axis)


def _medians(op: Any, skip_nan: bool) -> None:
    @converter(op.default)
    def of_all(ctx: Context, x: Array) -> Array:
        if is_empty(x):
            return full(ctx.out, np.nan)
        return _median(ctx, x.reshape(-1), 0, skip_nan)[0].reshape(())

    @converter(op.dim)
    def along_dim(ctx: Context, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        return _pair(ctx, *_median(ctx, at_least_1d(x), axis_of(x, dim), skip_nan))


_medians(aten.median, skip_nan=False)
_medians(aten.nanmedian, skip_nan=True)


@converter(aten.mode.default)
def mode(ctx: Context, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    axis = axis_of(x, dim)
    values, at = sort_with_positions(at_least_1d(x), axis)
    rank = positions(values.shape, axis)
    run_start = lax.cummax(where(values != jnp.roll(values, 1, axis), rank, 0), axis=axis)
    # The end of the first longest run: the least of the commonest values, at its last place.
    end = jnp.argmax(rank - run_start, axis, keepdims=True)
    return _pair(ctx, _take(values, end, axis), _take(at, end, axis))
