"""Average pooling, sliding and adaptive, with backward. Sums run one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.spatial.windows import (
    MAX_UNROLLED_TAPS,
    Taps,
    Window,
    adaptive_windows,
    from_axis,
    pad_axis,
    sliding_windows,
    spatial_rank,
)

Ints = Sequence[int]


def _window_sum(x: Array, window: Window) -> Array:
    if isinstance(window.taps, int) and window.taps <= MAX_UNROLLED_TAPS:
        return reduce(lax.add, window.shifted(x, 0))
    if window.tiles:
        return window.stacked(x, 0).sum(window.axis + 1, x.dtype)
    sizes, strides = [1] * x.ndim, [1] * x.ndim
    sizes[window.axis], strides[window.axis] = window.taps, window.stride
    zero = np.zeros((), x.dtype)
    return lax.reduce_window(window.padded(x, 0), zero, lax.add, sizes, strides, "VALID")


def _window_sum_transposed(grad: Array, window: Window) -> Array:
    if window.tiles:
        return window.spread(grad)
    grad = pad_axis(grad, window.axis, 0, 0, interior=window.stride - 1)
    size, padding = grad.shape[window.axis], window.taps - 1 - window.padding
    return _window_sum(
        grad, replace(window, size=size, count=window.size, stride=1, padding=padding)
    )


def _divided(
    ctx: Context,
    x: Array,
    windows: Sequence[Window],
    count_include_pad: bool,
    divisor_override: int | None,
) -> Array:
    divisor: Any = 1
    for window in windows:
        # What ceil_mode adds beyond the padding never counts.
        margin = window.padding if count_include_pad else 0
        start = window.starts()
        size = cast(ctx.real.count({window.axis: window.size}, [window.axis]), np.int32)
        length = jnp.minimum(start + window.taps, size + margin) - jnp.maximum(start, -margin)
        divisor = divisor * from_axis(jnp.maximum(length, 1), window.axis, x.ndim)
    divisor = jnp.broadcast_to(cast(divisor_override or divisor, x.dtype), x.shape)
    return lax.div(x, divisor)


@converter(aten.avg_pool2d.default, aten.avg_pool3d.default, promote=True)
def avg_pool(
    ctx: Context,
    x: Array,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Array:
    rank = spatial_rank(ctx)
    windows = sliding_windows(rank, x.shape, ctx.out.shape, kernel_size, stride, padding)
    return _divided(
        ctx, reduce(_window_sum, windows, x), windows, count_include_pad, divisor_override
    )


@converter(aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default, promote=True)
def avg_pool_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Array:
    windows = sliding_windows(spatial_rank(ctx), x.shape, grad.shape, kernel_size, stride, padding)
    grad = _divided(ctx, grad, windows, count_include_pad, divisor_override)
    return reduce(_window_sum_transposed, reversed(windows), grad)


def _adaptive_taps(size: int, count: int) -> Taps:
    positions, used = adaptive_windows(size, count)
    return Taps(positions, used / used.sum(1, keepdims=True), used)


def _needs_floats(ctx: Context, x: Any, *_: Any) -> str | None:
    return None if x.dtype.is_floating_point else "torch averages only floats adaptively"


@converter(
    aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool3d.default,
    promote=True,
    rejects=_needs_floats,
)
def adaptive_avg_pool(ctx: Context, x: Array, output_size: Ints) -> Array:
    shape = ctx.out.shape
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    for axis in range(x.ndim - spatial_rank(ctx), x.ndim):
        size, count = x.shape[axis], shape[axis]
        if size % count == 0:
            taps = size // count
            x = _window_sum(x, Window(axis, size, count, taps, taps, 0, 1)) / cast(taps, x.dtype)
        else:
            x = _adaptive_taps(size, count).apply(x, axis)
    return x


@converter(aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool3d_backward.default)
def adaptive_avg_pool_backward(ctx: Context, grad: Array, x: Array) -> Array:
    if 0 in grad.shape:
        return jnp.zeros_like(x)
    grad = widen(grad)
    for axis in reversed(range(x.ndim - spatial_rank(ctx), x.ndim)):
        size, count = x.shape[axis], grad.shape[axis]
        if size % count == 0:
            grad = jnp.repeat(grad / (size // count), size // count, axis)
        else:
            grad = _adaptive_taps(size, count).transposed(size).apply(grad, axis)
    return cast(grad, x.dtype)
