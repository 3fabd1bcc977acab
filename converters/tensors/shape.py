"""Ops that rearrange whole tensors: reshapes, transposes, broadcasts, joins and splits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.arrays import axis_of, broadcast, full, is_empty
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast
from torch2xla.converters.registry import aten, converter, prims


@converter(
    aten.view.default,
    aten.view_copy.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten._reshape_copy.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.squeeze_copy.default,
    aten.squeeze_copy.dim,
    aten.squeeze_copy.dims,
    aten.unsqueeze.default,
    aten.unsqueeze_copy.default,
    prims.collapse.default,
    prims.collapse_view.default,
    prims.reshape.default,
    prims.split_dim.default,
    prims.squeeze.default,
)
def reshape(ctx: Context, x: Array, *_: Any) -> Array:
    return lax.reshape(x, ctx.out.shape)


@converter(aten.expand.default, aten.expand_copy.default)
def expand(ctx: Context, x: Array, size: Any, *, implicit: bool = False) -> Array:
    return broadcast(x, ctx.out.shape)


@converter(prims.broadcast_in_dim.default)
def broadcast_in_dim(ctx: Context, x: Array, shape: Any, dims: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(x, ctx.out.shape, tuple(dims))


@converter(aten.permute.default, aten.permute_copy.default, prims.transpose.default)
def permute(ctx: Context, x: Array, dims: Sequence[int]) -> Array:
    return lax.transpose(x, [axis_of(x, d) for d in dims])


@converter(aten.transpose.int, aten.transpose_copy.int, aten.t.default, aten.t_copy.default)
def transpose(ctx: Context, x: Array, a: int = 0, b: int = -1) -> Array:
    if x.ndim < 2:
        return x
    order = list(range(x.ndim))
    order[a], order[b] = order[b], order[a]
    return lax.transpose(x, order)


@converter(aten.flip.default, prims.rev.default)
def flip(ctx: Context, x: Array, dims: Sequence[int]) -> Array:
    return lax.rev(x, [d % x.ndim for d in dims]) if x.ndim else x


@converter(aten.roll.default, dynamic=("shifts",))
def roll(ctx: Context, x: Array, shifts: Sequence[Any], dims: Sequence[int]) -> Array:
    if x.ndim == 0 or is_empty(x):
        return x
    if not dims:
        return jnp.roll(x, shifts[0])
    for shift, dim in zip(shifts, dims, strict=True):
        x = jnp.roll(x, shift, dim)
    return x


@converter(aten.repeat.default)
def repeat(ctx: Context, x: Array, repeats: Sequence[Any]) -> Array:
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    interleaved = [size for pair in zip(repeats, shape, strict=True) for size in pair]
    kept = range(1, len(interleaved), 2)[len(repeats) - x.ndim :]
    return lax.reshape(lax.broadcast_in_dim(x, interleaved, kept), ctx.out.shape)


@converter(aten.cat.default, prims.cat.default)
def cat(ctx: Context, tensors: Sequence[Array], dim: int = 0) -> Array:
    # torch lets an empty tensor of shape (0,) join tensors of any rank.
    parts = [cast(x, ctx.out.dtype) for x in tensors if not is_empty(x)]
    return lax.concatenate(parts, dim % parts[0].ndim) if parts else full(ctx.out, 0)


@converter(aten.stack.default)
def stack(ctx: Context, tensors: Sequence[Array], dim: int = 0) -> Array:
    return cat(ctx, [lax.expand_dims(x, [dim]) for x in tensors], dim)


@converter(
    aten.split.Tensor,
    aten.split_copy.Tensor,
    aten.split_with_sizes.default,
    aten.split_with_sizes_copy.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)
def split(ctx: Context, x: Array, sizes: Any, dim: int = 0) -> list[Array]:
    axis = axis_of(x, dim)
    return list(lax.split(x, [part.shape[axis] for part in ctx.out], axis)) if ctx.out else []


@converter(aten.unbind.int, aten.unbind_copy.int)
def unbind(ctx: Context, x: Array, dim: int = 0) -> list[Array]:
    return [lax.index_in_dim(x, i, axis_of(x, dim), keepdims=False) for i in range(len(ctx.out))]


@converter(aten.pixel_shuffle.default)
def pixel_shuffle(ctx: Context, x: Array, factor: int) -> Array:
    if is_empty(x):
        return full(ctx.out, 0)
    blocks = x.reshape(-1, factor, factor, *x.shape[-2:])
    return blocks.transpose(0, 3, 1, 4, 2).reshape(ctx.out.shape)


@converter(aten.pixel_unshuffle.default)
def pixel_unshuffle(ctx: Context, x: Array, factor: int) -> Array:
    if is_empty(x):
        return full(ctx.out, 0)
    height, width = ctx.out.shape[-2:]
    blocks = x.reshape(-1, height, factor, width, factor)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(ctx.out.shape)
