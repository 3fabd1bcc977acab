"""Less common products: bilinear forms, cross products, the trace and time-major convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.registry import aten, converter


@converter(aten._trilinear.default, promote=True)
def trilinear(ctx: Context, a: Array, b: Array, c: Array, *dims: Sequence[int]) -> Array:
    # Each operand lists the axes that it lacks; then come the axes to sum over.
    rank = a.ndim + len(dims[0])
    *present, kept = (
        [axis for axis in range(rank) if axis not in {d % rank for d in listed}]
        for listed in dims[:4]
    )
    used = {axis for axes in present for axis in axes}
    operands: list[Any] = [item for pair in zip((a, b, c), present, strict=True) for item in pair]
    return jnp.einsum(*operands, [axis for axis in kept if axis in used]).reshape(ctx.out.shape)


@converter(aten.linalg_cross.default, promote=True)
def cross(ctx: Context, a: Array, b: Array, *, dim: int) -> Array:
    return jnp.cross(a, b, axis=dim)


@converter(aten.trace.default, promote=True)
def trace(ctx: Context, x: Array) -> Array:
    return jnp.diagonal(x).sum(dtype=x.dtype)


@converter(aten.conv_tbc.default, promote=True)
def conv_tbc(ctx: Context, x: Array, weight: Array, bias: Array, pad: int) -> Array:
    numbers = ("WNC", "WIO", "WNC")
    return bias + lax.conv_general_dilated(x, weight, (1,), [(pad, pad)], dimension_numbers=numbers)
