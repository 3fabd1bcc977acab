"""The rounding that quantisation-aware training simulates."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.arrays import along, axis_of, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.elementwise.arithmetic import divide
from torch2xla.converters.registry import aten, converter


@converter(aten.fake_quantize_per_tensor_affine_cachemask.default)
def per_tensor(
    ctx: Context, x: Array, scale: Any, zero_point: Any, low: int, high: int
) -> tuple[Array, Array]:
    """The rounded values, and where they were not clipped, which is where a gradient passes."""
    wide = widen(x)
    scale, zero_point = cast(scale, wide.dtype), cast(zero_point, wide.dtype)
    steps = wide * divide(jnp.ones_like(scale), scale)
    level = lax.round(steps, lax.RoundingMethod.TO_NEAREST_EVEN) + zero_point
    inside = (level >= low) & (level <= high)
    result = (
        where(inside, level, where(level > high, high, cast(low, level.dtype))) - zero_point
    ) * scale
    # jax.grad then sees torch's straight-through gradient.
    through = where(inside, wide - lax.stop_gradient(wide), 0)
    return cast(lax.stop_gradient(result) + through, x.dtype), inside


@converter(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def per_tensor_if_enabled(
    ctx: Context, x: Array, scale: Array, zero_point: Array, enabled: Array, low: int, high: int
) -> tuple[Array, Array]:
    result, inside = per_tensor(ctx, x, scale.reshape(()), zero_point.reshape(()), low, high)
    off = enabled.reshape(()) == 0
    return where(off, x, result), inside | off


def _float_zero_point(ctx: Context, x: Any, scale: Any, zero_point: Any, *_: Any) -> str | None:
    return "its zero point is not an integer" if zero_point.dtype.is_floating_point else None


@converter(aten.fake_quantize_per_channel_affine_cachemask.default, rejects=_float_zero_point)
def per_channel(
    ctx: Context, x: Array, scale: Array, zero_point: Array, axis: int, low: int, high: int
) -> tuple[Array, Array]:
    message = "`zero_point` must be between `quant_min` and `quant_max`."
    ctx.check((zero_point >= low) & (zero_point <= high), RuntimeError, message)
    scale, zero_point = (along(v, x.shape, axis_of(x, axis)) for v in (scale, zero_point))
    return per_tensor(ctx, x, scale, zero_point, low, high)
