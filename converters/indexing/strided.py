"""Ops that address a tensor's memory by strides, and sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.arrays import axis_of, broadcast, full, index_dtype, is_empty
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast
from torch2xla.converters.registry import aten, converter, prims
from torch2xla.graph.spec import Size, TensorSpec, dense_strides


def _extent(shape: Sequence[Size], stride: Sequence[Size]) -> Size:
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def _addresses(shape: Sequence[Size], stride: Sequence[Size], offset: Size) -> Array:
    dtype = index_dtype(offset + _extent(shape, stride))
    addresses = broadcast(cast(offset, dtype), shape)
    for axis, step in enumerate(stride):
        addresses += lax.broadcasted_iota(dtype, tuple(shape), axis) * cast(step, dtype)
    return addresses


def _dense_order(shape: Sequence[Size], stride: Sequence[Size]) -> list[int] | None:
    """The dimensions from outermost to innermost, if they tile a block of memory exactly."""
    left = [d for d, size in enumerate(shape) if size != 1]
    order: list[int] = []
    step = 1
    while left:
        inner = next((d for d in left if stride[d] == step), None)
        if inner is None:
            return None
        left.remove(inner)
        order.insert(0, inner)
        step *= shape[inner]
    return [d for d, size in enumerate(shape) if size == 1] + order


def _memory(x: Array, shape: Sequence[Size], stride: Sequence[Size]) -> Array:
    """The memory that x covers, from its first element on, with zeros in the gaps."""
    order = _dense_order(shape, stride)
    if order is not None:
        return lax.transpose(x, order).reshape(-1)
    return jnp.zeros(_extent(shape, stride), x.dtype).at[_addresses(shape, stride, 0)].set(x)


def _view(memory: Array, shape: Sequence[Size], stride: Sequence[Size], offset: Size) -> Array:
    distinct = [1 if step == 0 else size for size, step in zip(shape, stride, strict=True)]
    order = _dense_order(distinct, stride)
    if order is None:
        return broadcast(memory[_addresses(distinct, stride, offset)], shape)
    block = lax.slice_in_dim(memory, offset, offset + math.prod(distinct))
    block = block.reshape([distinct[d] for d in order])
    return broadcast(lax.transpose(block, [order.index(d) for d in range(len(order))]), shape)


def _reads_outside(
    ctx: Context,
    x: TensorSpec,
    size: Sequence[Size],
    stride: Sequence[Size],
    offset: Size | None = None,
) -> str | None:
    numbers = (*size, *stride, *x.shape, *x.stride, offset or 0)
    if not all(isinstance(n, int) for n in numbers) or 0 in size:
        return None
    if offset is not None and not isinstance(x.offset, int):
        return "its input's place in memory changes from call to call"
    start = 0 if offset is None else offset - x.offset
    inside = x.numel and start >= 0 and start + _extent(size, stride) <= _extent(x.shape, x.stride)
    distinct = [1 if step == 0 else n for n, step in zip(x.shape, x.stride, strict=True)]
    if inside and _dense_order(distinct, x.stride) is not None:
        return None
    if start == 0 and all(_steps_within(x, n, step) for n, step in zip(size, stride, strict=True)):
        used = [step for n, step in zip(size, stride, strict=True) if n > 1 and step]
        if inside and len(set(used)) == len(used):
            return None
    return "it may read memory that is outside its input"


def _steps_within(x: TensorSpec, size: int, step: int) -> bool:
    dims = zip(x.shape, x.stride, strict=True)
    return size == 1 or step == 0 or any(step == s and size <= n for n, s in dims)


@converter(
    aten.as_strided.default,
    aten.as_strided_copy.default,
    prims.as_strided.default,
    rejects=_reads_outside,
)
def as_strided(
    ctx: Context, x: Array, size: Any, stride: Sequence[Size], offset: Size | None = None
) -> Array:
    if is_empty(ctx.out):
        return full(ctx.out, 0)
    spec = ctx.spec("a" if str(ctx.node.target).startswith("prims") else "self")
    start = 0 if offset is None else offset - spec.offset
    return _view(_memory(x, spec.shape, spec.stride), ctx.out.shape, stride, start)


@converter(aten.as_strided_scatter.default, prims.as_strided_scatter.default)
def as_strided_scatter(
    ctx: Context,
    x: Array,
    source: Array,
    size: Sequence[Size],
    stride: Sequence[Size],
    offset: Size | None = None,
) -> Array:
    if is_empty(source) or is_empty(x):
        return x
    spec = ctx.spec("self")
    start = 0 if offset is None else offset - spec.offset
    memory = _memory(x, spec.shape, spec.stride)
    # Writes outside x land in memory that x cannot show.
    memory = memory.at[_addresses(size, stride, start)].set(
        cast(source, x.dtype), mode="drop", wrap_negative_indices=False
    )
    return _view(memory, spec.shape, spec.stride, 0)


@converter(aten.resize.default, aten.resize_as.default)
def resize(ctx: Context, x: Array, _: Any) -> Array:
    # The new tensor takes over the old one's memory as it lies; any more is uninitialised.
    if is_empty(x) or is_empty(ctx.out):
        return full(ctx.out, 0)
    spec, shape = ctx.spec("self"), ctx.out.shape
    memory = _memory(x, spec.shape, spec.stride)
    memory = lax.pad(memory, cast(0, x.dtype), [(0, math.prod(shape) - memory.size, 0)])
    return _view(memory, shape, dense_strides(shape), 0)


@converter(aten.unfold.default, aten.unfold_copy.default)
def unfold(ctx: Context, x: Array, dim: int, size: int, step: int) -> Array:
    if x.ndim == 0 or is_empty(ctx.out):
        return full(ctx.out, 0) if is_empty(ctx.out) else x.reshape(1)
    axis = axis_of(x, dim)
    count = ctx.out.shape[axis]
    if size == step:
        windows = lax.slice_in_dim(x, 0, count * size, axis=axis)
        windows = windows.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    else:
        windows = jnp.take(x, _addresses((count, size), (step, 1), 0), axis, mode="clip")
    return jnp.moveaxis(windows, axis + 1, -1)


@converter(aten.unfold_backward.default)
def unfold_backward(ctx: Context, grad: Array, sizes: Any, dim: int, size: int, step: int) -> Array:
    if is_empty(grad) or not ctx.out.shape:
        return full(ctx.out, 0) if is_empty(grad) else grad.reshape(())
    axis = axis_of(ctx.out, dim)
    at = (slice(None),) * axis + (_addresses((grad.shape[axis], size), (step, 1), 0),)
    return full(ctx.out, 0).at[at].add(jnp.moveaxis(grad, -1, axis + 1))
