"""Convolution on the CPU with channels last, which is the layout of XLA's own kernel.

Arrays come and go in torch's order. `lowering/layouts.py` removes the transposes between layers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.fences import stored
from torch2xla.converters.spatial.channels import channels_first, channels_last
from torch2xla.converters.spatial.convolution_products import (
    MAX_DEPTHWISE_TAPS,
    backwards,
    is_depthwise,
    tap,
)
from torch2xla.converters.spatial.windows import Window

_WHOLE = (0, 0, 0)


def suits(
    x_shape: Sequence[Any], weight: Array, windows: Sequence[Window], is_laid_out: bool
) -> bool:
    """`is_laid_out` says that the weight is stored with its taps first."""
    taps = math.prod(weight.shape[2:])
    if weight.dtype != jnp.float32 or len(windows) > 2:
        return False
    if is_depthwise(x_shape, weight):
        return taps <= MAX_DEPTHWISE_TAPS
    if weight.shape[1] != x_shape[1] or (taps > 1 and all(window.tiles for window in windows)):
        return False
    positions = x_shape[0] * math.prod(window.count for window in windows)
    # Any other weight is transposed on each call, which few positions do not repay.
    return taps == 1 or is_laid_out or 2 * positions >= weight.shape[0]


def correlate(x: Array, weight: Array, windows: Sequence[Window]) -> Array:
    if is_depthwise(x.shape, weight):
        form = _depthwise
    else:
        form = _pointwise if all(window.taps == 1 for window in windows) else _native
    return channels_first(form(channels_last(x), weight, _moved(windows)))


def _native(x: Array, weight: Array, windows: Sequence[Window]) -> Array:
    space = "DHW"[-len(windows) :]
    return lax.conv_general_dilated(
        x,
        lax.transpose(weight, (*range(2, weight.ndim), 1, 0)),
        [window.stride for window in windows],
        [(window.padding, window.overhang) for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
    )


def _pointwise(x: Array, weight: Array, windows: Sequence[Window]) -> Array:
    [x] = _shifted(_padded(x, windows), windows)
    rows, matrix = x.reshape(-1, x.shape[-1]), weight.reshape(weight.shape[:2])
    return lax.dot_general(rows, matrix, (((1,), (1,)), ((), ()))).reshape(*x.shape[:-1], -1)


def _depthwise(x: Array, weight: Array, windows: Sequence[Window]) -> Array:
    return _weighted_sum(_shifted(_padded(x, windows), windows), weight)


def depthwise_input_gradient(grad: Array, weight: Array, windows: Sequence[Window]) -> Array:
    """The flipped kernel over the spread gradient. JAX's transpose would pad once for each tap."""
    reverse = [replace(backwards(window), stride=1) for window in _moved(windows)]
    margins = [
        (back.padding, -window.overhang + window.dilation * (window.taps - 1), window.stride - 1)
        for window, back in zip(windows, reverse, strict=True)
    ]
    spread = lax.pad(channels_last(grad), jnp.zeros((), grad.dtype), [_WHOLE, *margins, _WHOLE])
    return channels_first(_weighted_sum(_shifted(spread, reverse)[::-1], weight))


def depthwise_products(x: Array, grad: Array, windows: Sequence[Window]) -> list[Array]:
    """For each tap, the terms whose sum in each channel is that weight's gradient."""
    moved = _moved(windows)
    shifted = _shifted(_padded(channels_last(x), moved), moved)
    return [channels_first(part * channels_last(grad)) for part in shifted]


def _moved(windows: Sequence[Window]) -> list[Window]:
    return [replace(window, axis=window.axis - 1) for window in windows]


def _padded(x: Array, windows: Sequence[Window]) -> Array:
    """XLA would not join a pad for each axis into one."""
    margins = [(window.padding, window.overhang, 0) for window in windows]
    return lax.pad(x, jnp.zeros((), x.dtype), [_WHOLE, *margins, _WHOLE])


def _shifted(padded: Array, windows: Sequence[Window]) -> list[Array]:
    """What each tap reads, in the order of the weight."""
    parts = [padded]
    for window in windows:
        parts = [tap(x, window.axis, window, i) for x in parts for i in range(window.taps)]
    return parts


def _weighted_sum(parts: Sequence[Array], weight: Array) -> Array:
    # Fused, each position would read the weight with a stride, in four times the time.
    rows = stored(weight.reshape(weight.shape[0], -1).T)
    return reduce(lax.add, (part * rows[i] for i, part in enumerate(parts)))
