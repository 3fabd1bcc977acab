"""Convolution in any number of dimensions: grouped, transposed, forward and backward."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.normalization import Results, as_results
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.windows import per_axis


@dataclass(frozen=True)
class Geometry:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def of(cls, x: Array, stride: Any, padding: Any, dilation: Any, groups: int) -> Geometry:
        rank = x.ndim - 2
        return cls(
            per_axis(stride, rank), per_axis(padding, rank), per_axis(dilation, rank), groups
        )


def _correlate(ctx: Context, x: Array, weight: Array, geometry: Geometry) -> Array:
    return lax.conv_general_dilated(
        x,
        weight,
        geometry.stride,
        [(p, p) for p in geometry.padding],
        rhs_dilation=geometry.dilation,
        feature_group_count=geometry.groups,
        precision=ctx.target.conv_precision,
    )


def _spread(ctx: Context, y: Array, weight: Array, geometry: Geometry, shape: Any) -> Array:
    """The transpose of `_correlate` in its input, which has the given shape."""
    groups, kernel = geometry.groups, weight.shape[2:]
    flipped = lax.rev(weight, tuple(range(2, weight.ndim)))
    flipped = flipped.reshape(groups, weight.shape[0] // groups, *weight.shape[1:]).swapaxes(1, 2)
    flipped = flipped.reshape(groups * weight.shape[1], weight.shape[0] // groups, *kernel)
    padding = []
    for size, count, taps, stride, pad, dilation in zip(
        shape[2:], y.shape[2:], kernel, geometry.stride, geometry.padding, geometry.dilation,
        strict=True,
    ):  # fmt: skip
        padding.append(((taps - 1) * dilation - pad, size + pad - (count - 1) * stride - 1))
    return lax.conv_general_dilated(
        y,
        flipped,
        (1,) * len(kernel),
        padding,
        lhs_dilation=geometry.stride,
        rhs_dilation=geometry.dilation,
        feature_group_count=groups,
        precision=ctx.target.conv_precision,
    )


def _weight_gradient(
    ctx: Context, x: Array, grad: Array, weight: Array, geometry: Geometry
) -> Array:
    return jax.linear_transpose(lambda w: _correlate(ctx, x, w, geometry), weight)(grad)[0]


def _operand(ctx: Context, x: Array) -> Array:
    # Accelerators accumulate narrow floats in float32 by themselves.
    return x if ctx.platform in ("cuda", "tpu") else widen(x)


@converter(aten.convolution.default, aten._convolution.default)
def convolution(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: bool,
) -> Array:
    geometry = Geometry.of(x, stride, padding, dilation, groups)
    x, weight = _operand(ctx, x), _operand(ctx, weight)
    if 0 in x.shape or 0 in ctx.out.shape:
        y = jnp.zeros(ctx.out.shape, x.dtype)
    elif transposed:
        y = _spread(ctx, x, weight, geometry, ctx.out.shape)
    else:
        y = _correlate(ctx, x, weight, geometry)
    if bias is not None and 0 not in y.shape:
        y = y + lax.broadcast_in_dim(cast(bias, y.dtype), y.shape, (1,))
    return cast(y, ctx.out.dtype)


@converter(aten.convolution_backward.default)
def convolution_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    output_mask: list[bool],
) -> Results:
    geometry = Geometry.of(x, stride, padding, dilation, groups)
    grad, x, weight = (_operand(ctx, operand) for operand in (grad, x, weight))
    grad_x = grad_weight = None
    if 0 not in x.shape and 0 not in grad.shape:
        if output_mask[0] and transposed:
            # Output padding can leave room for more windows than the input had.
            grad_x = lax.slice(_correlate(ctx, grad, weight, geometry), (0,) * x.ndim, x.shape)
        elif output_mask[0]:
            grad_x = _spread(ctx, grad, weight, geometry, x.shape)
        if output_mask[1] and transposed:
            windows = jax.eval_shape(lambda g: _correlate(ctx, g, weight, geometry), grad).shape
            padded = jnp.pad(x, [(0, n - m) for n, m in zip(windows, x.shape, strict=True)])
            grad_weight = _weight_gradient(ctx, grad, padded, weight, geometry)
        elif output_mask[1]:
            grad_weight = _weight_gradient(ctx, x, grad, weight, geometry)
    grad_bias = lax.reduce_sum(widen(grad), (0, *range(2, grad.ndim)))
    return as_results(ctx, grad_x, grad_weight, grad_bias)
