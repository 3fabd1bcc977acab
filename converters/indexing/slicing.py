"""Slices, selections and diagonals, with the ops that write them back."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import (
    along,
    axis_of,
    full,
    index_dtype,
    is_empty,
    is_traced,
    positions,
    where,
)
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast
from torch2xla.converters.indexing.advanced import Slices
from torch2xla.converters.registry import aten, converter
from torch2xla.graph.spec import Size


def _slice_start(start: Any, size: Size) -> Any:
    """Where a slice that is not empty begins."""
    if start is None:
        return 0
    if is_traced(start):
        return jnp.where(start < 0, jnp.maximum(start + size, 0), start)
    return start if start >= 0 else jax.core.max_dim(start + size, 0)


def _select_index(ctx: Context, index: Any, size: Size) -> Any:
    if not is_traced(index):
        return index if index >= 0 else index + size
    ctx.check((index >= -size) & (index < size), IndexError, "select(): index out of range")
    return jnp.where(index < 0, index + size, index)


def _read(x: Array, axis: int, start: Any, length: Size, step: Size = 1) -> Array:
    span = (length - 1) * step + 1
    if is_traced(start):
        x, start = lax.dynamic_slice_in_dim(x, start, span, axis), 0
    if length == x.shape[axis]:
        return x
    return lax.slice_in_dim(x, start, start + span, 1 if length == 1 else step, axis)


def _spread(x: Array, axis: int, size: Size, start: Any, step: Size) -> Array:
    """Zeros of length `size` along `axis`, with x's slices at start, start + step and so on."""
    gap = 0 if x.shape[axis] == 1 else step - 1
    span = x.shape[axis] + (x.shape[axis] - 1) * gap
    config = [(0, 0, 0)] * x.ndim
    zero = cast(0, x.dtype)
    if is_traced(start):
        config[axis] = (size - span, size - span, gap)
        return lax.dynamic_slice_in_dim(lax.pad(x, zero, config), size - span - start, size, axis)
    config[axis] = (start, size - start - span, gap)
    return lax.pad(x, zero, config)


def _write(ctx: Context, x: Array, update: Array, axis: int, start: Any, step: Size = 1) -> Array:
    size, length = x.shape[axis], update.shape[axis]
    if length == size:
        return update
    if ctx.platform in ("cuda", "tpu") and (step == 1 or length == 1):
        return lax.dynamic_update_slice_in_dim(x, update, start, axis)
    much = isinstance(size, int) and isinstance(length, int) and 4 * length > size
    if not is_traced(start) and (much or ctx.target.sharded):
        # One fused pass over x costs less than scattering most of it.
        written = _spread(jnp.ones(length, np.bool_), 0, size, start, step)
        return where(along(written, x.shape, axis), _spread(update, axis, size, start, step), x)
    rows = lax.iota(index_dtype(size), length)
    rows = rows * cast(step, rows.dtype) + cast(start, rows.dtype)
    return Slices.at(x, {axis: rows}).write(x, update)


@converter(aten.slice.Tensor, aten.slice_copy.Tensor, dynamic=("start", "end"))
def slice_(ctx: Context, x: Array, dim: int, start: Any, end: Any, step: Size) -> Array:
    axis = axis_of(x, dim)
    if is_empty(ctx.out):
        return full(ctx.out, 0)
    if ctx.out.shape == x.shape:
        return x
    return _read(x, axis, _slice_start(start, x.shape[axis]), ctx.out.shape[axis], step)


@converter(aten.slice_scatter.default, dynamic=("start", "end"))
def slice_scatter(
    ctx: Context, x: Array, source: Array, dim: int, start: Any, end: Any, step: Size
) -> Array:
    axis, source = axis_of(x, dim), cast(source, x.dtype)
    if is_empty(source):
        return x
    return _write(ctx, x, source, axis, _slice_start(start, x.shape[axis]), step)


@converter(aten.slice_backward.default, dynamic=("start", "end"))
def slice_backward(
    ctx: Context, grad: Array, sizes: Any, dim: int, start: Any, end: Any, step: Size
) -> Array:
    if is_empty(grad):
        return full(ctx.out, 0)
    if grad.shape == ctx.out.shape:
        return grad
    size = ctx.out.shape[dim]
    return _spread(grad, axis_of(grad, dim), size, _slice_start(start, size), step)


@converter(aten.select.int, aten.select_copy.int, dynamic=("index",))
def select(ctx: Context, x: Array, dim: int, index: Any) -> Array:
    axis = axis_of(x, dim)
    return lax.squeeze(_read(x, axis, _select_index(ctx, index, x.shape[axis]), 1), [axis])


@converter(aten.select_scatter.default, dynamic=("index",))
def select_scatter(ctx: Context, x: Array, source: Array, dim: int, index: Any) -> Array:
    axis = axis_of(x, dim)
    source = lax.expand_dims(cast(source, x.dtype), [axis])
    return _write(ctx, x, source, axis, _select_index(ctx, index, x.shape[axis]))


@converter(aten.select_backward.default, dynamic=("index",))
def select_backward(ctx: Context, grad: Array, sizes: Any, dim: int, index: Any) -> Array:
    axis, size = axis_of(ctx.out, dim), ctx.out.shape[dim]
    return _spread(lax.expand_dims(grad, [axis]), axis, size, _select_index(ctx, index, size), 1)


@converter(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(ctx: Context, x: Array, offset: int, dim1: int, dim2: int) -> Array:
    if is_empty(ctx.out):
        return full(ctx.out, 0)
    steps = positions(ctx.out.shape[-1:], 0)
    matrices = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    return matrices[..., steps + max(-offset, 0), steps + max(offset, 0)]


@converter(aten.diagonal_scatter.default)
def diagonal_scatter(
    ctx: Context, x: Array, source: Array, offset: int, dim1: int, dim2: int
) -> Array:
    if is_empty(source):
        return x
    matrices = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    shape = matrices.shape[-2:]
    by_row = _spread(cast(source, x.dtype), source.ndim - 1, shape[0], max(-offset, 0), 1)
    on_diagonal = positions(shape, 1) - positions(shape, 0) == offset
    return jnp.moveaxis(where(on_diagonal, by_row[..., None], matrices), (-2, -1), (dim1, dim2))


@converter(aten.diagonal_backward.default)
def diagonal_backward(
    ctx: Context, grad: Array, sizes: Any, offset: int, dim1: int, dim2: int
) -> Array:
    return diagonal_scatter(ctx, full(ctx.out, 0), grad, offset, dim1, dim2)


@converter(aten.diag_embed.default)
def diag_embed(ctx: Context, x: Array, offset: int, dim1: int, dim2: int) -> Array:
    return diagonal_scatter(ctx, full(ctx.out, 0), x, offset, dim1, dim2)
