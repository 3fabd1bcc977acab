"""Convolution in any number of dimensions: grouped, transposed, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.results import Results, as_results
from torch2xla.converters.spatial import convolution_products as products
from torch2xla.converters.spatial.windows import sliding_windows
from torch2xla.converters.sums import summed
from torch2xla.graph.spec import TensorSpec


class Correlation:
    """The linear map from a `wide` array to a `narrow` one, and its two transposes.

    A transposed convolution is the same map run the other way, so its output is the wide side.
    """

    def __init__(
        self, ctx: Context, wide: Sequence[Any], narrow: Sequence[Any], weight: Array, *steps: Any
    ) -> None:
        self.wide, self.weight, self.precision = tuple(wide), weight, ctx.target.conv_precision
        self.groups = wide[1] // weight.shape[1]
        self.windows = sliding_windows(weight.ndim - 2, wide, narrow, weight.shape[2:], *steps)
        self.as_products = (
            ctx.platform == "cpu"
            and not ctx.target.sharded
            and products.can_multiply(wide, weight, self.windows)
        )

    def forward(self, x: Array) -> Array:
        if self.as_products:
            return products.correlate(x, self.weight, self.windows)
        return self._native(x, self.weight)

    def backward(self, y: Array) -> Array:
        if not jnp.issubdtype(y.dtype, jnp.inexact):  # JAX transposes only what has gradients
            return self._spread(y)
        if self.as_products:
            return products.input_gradient(y, self.weight, self.windows, self.wide)
        like = jax.ShapeDtypeStruct(self.wide, y.dtype)
        return jax.linear_transpose(self.forward, like)(y)[0]

    def weight_gradient(self, x: Array, y: Array) -> Array:
        if self.as_products:
            return products.weight_gradient(x, y, self.weight, self.windows)
        return jax.linear_transpose(lambda w: self._native(x, w), self.weight)(y)[0]

    def _spread(self, y: Array) -> Array:
        taps = self.weight.shape[2:]
        weight = self.weight.reshape(self.groups, -1, *self.weight.shape[1:]).swapaxes(1, 2)
        weight = lax.rev(weight.reshape(self.wide[1], -1, *taps), range(2, y.ndim))
        reaches = [(w, w.dilation * (w.taps - 1)) for w in self.windows]
        return lax.conv_general_dilated(
            y,
            weight,
            [1] * len(taps),
            [(reach - w.padding, reach - w.overhang) for w, reach in reaches],
            lhs_dilation=[window.stride for window in self.windows],
            rhs_dilation=[window.dilation for window in self.windows],
            feature_group_count=self.groups,
        )

    def _native(self, x: Array, weight: Array) -> Array:
        def after(window: Any) -> Any:
            # cuDNN wants equal padding on both sides, which serves unless it adds a window.
            spare = window.padding - window.overhang
            serves = isinstance(spare, int) and 0 <= spare < window.stride
            return window.padding if serves else window.overhang

        return lax.conv_general_dilated(
            x,
            weight,
            [window.stride for window in self.windows],
            [(window.padding, after(window)) for window in self.windows],
            rhs_dilation=[window.dilation for window in self.windows],
            feature_group_count=self.groups,
            precision=self.precision,
        )


def _ready_for_update(grad_x: Array | None, grad: Array, weight: TensorSpec) -> tuple[Any, Array]:
    """Spares a GPU two copies of a weight that is updated in place.

    The update has to wait for the weight's last reader. And the gradient crosses as a vector, which
    has one layout: XLA would otherwise update the weight in cuDNN's layout, and copy it back.
    """
    stored = lax.transpose(grad, weight.dim_order)
    grad_x, flat = lax.optimization_barrier((grad_x, stored.ravel()))
    back = list(map(weight.dim_order.index, range(weight.ndim)))
    return grad_x, lax.transpose(flat.reshape(stored.shape), back)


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
    *_: Any,
) -> Array:
    x, weight, shape = _operand(ctx, x), _operand(ctx, weight), ctx.out.shape
    if 0 in x.shape or 0 in shape:
        y = jnp.zeros(shape, x.dtype)
    elif transposed:
        y = Correlation(ctx, shape, x.shape, weight, stride, padding, dilation).backward(x)
    else:
        y = Correlation(ctx, x.shape, shape, weight, stride, padding, dilation).forward(x)
    if bias is not None and 0 not in shape:
        y = y + lax.broadcast_in_dim(cast(bias, y.dtype), shape, (1,))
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
    grad, x, weight = (_operand(ctx, operand) for operand in (grad, x, weight))
    grad_x = grad_weight = None
    if 0 not in x.shape and 0 not in grad.shape:
        wide, narrow = (grad, x) if transposed else (x, grad)
        linear = Correlation(ctx, wide.shape, narrow.shape, weight, stride, padding, dilation)
        if output_mask[0]:
            grad_x = linear.forward(grad) if transposed else linear.backward(grad)
        if output_mask[1]:
            grad_weight = linear.weight_gradient(wide, narrow)
            if ctx.target.is_one_gpu:
                grad_x, grad_weight = _ready_for_update(grad_x, grad_weight, ctx.spec("weight"))
    grad_bias = summed(ctx, widen(grad), (0, *range(2, grad.ndim)))
    return as_results(ctx, [grad_x, grad_weight, grad_bias])
