"""grid_sample in two and three dimensions, with backward."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.results import as_results
from torch2xla.converters.spatial.windows import cubic

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def _confined(position: Array, size: Array, padding: int, corners: bool) -> Array:
    if padding == ZEROS:
        return position
    if padding == REFLECTION:
        low, span = (0.0, jnp.maximum(size - 1, 1)) if corners else (-0.5, size)
        offset = jnp.where(position < low, low - position, position - low) % (2 * span)
        position = low + jnp.where(offset < span, offset, 2 * span - offset)
    # Not clip: torch gives the border itself no gradient, and sends NaN to 0.
    return jnp.where(position > 0, jnp.where(position < size - 1, position, size - 1), 0)


def _neighbours(
    coordinate: Array, length: Any, mode: int, padding: int, corners: bool
) -> list[tuple[Array, Any]]:
    """Along one axis, the pixel positions that a coordinate in [-1, 1] reads, with weights."""
    size = cast(length, coordinate.dtype)
    position = (coordinate + 1) * ((size - 1) / 2 if corners else size / 2) - (not corners) / 2
    if mode == CUBIC:
        left = jnp.floor(position)
        t = position - left
        return [
            (_confined(left + i, size, padding, corners), cubic(t - i if i < 1 else i - t, -0.75))
            for i in range(-1, 3)
        ]
    position = _confined(position, size, padding, corners)
    return [(jnp.round(position), 1)] if mode == NEAREST else between(position)


def between(position: Array) -> list[tuple[Array, Any]]:
    """The pixels on either side of a position, with their linear weights."""
    left = jnp.floor(position)
    return [(left, 1 - (position - left)), (left + 1, position - left)]


def read_pixels(pixels: Array, sizes: Sequence[Any], axes: Sequence[Any]) -> Array:
    """Sums weighted rows of `pixels`, a flat image with channels last. Outside it lies zero.

    `axes` holds, for each axis of `sizes`, pairs of whole-number positions and their weights.
    """
    total: Any = 0
    for corner in itertools.product(*axes):
        row: Any = 0
        inside: Any = True
        for (position, _), size in zip(corner, sizes, strict=True):
            inside &= (position >= 0) & (position < cast(size, position.dtype))
            row = row * size + position.astype(np.int32)
        values = jnp.where(inside[..., None], jnp.take(pixels, row, 0, mode="clip"), 0)
        total += values * jnp.asarray(math.prod(weight for _, weight in corner))[..., None]
    return total


@converter(
    aten.grid_sampler_2d.default,
    aten.grid_sampler_3d.default,
    aten._grid_sampler_2d_cpu_fallback.default,
    aten.cudnn_grid_sampler.default,
    promote=True,
)
def grid_sample(
    ctx: Context,
    x: Array,
    grid: Array,
    mode: int = LINEAR,
    padding: int = ZEROS,
    corners: bool = True,
) -> Array:
    channels, *sizes = x.shape[1:]

    def one_image(image: Array, grid: Array) -> Array:
        # The grid lists x first, the reverse of the image's axes.
        axes = [
            _neighbours(grid[..., -1 - d], ctx.real.count(x.shape, [2 + d]), mode, padding, corners)
            for d in range(len(sizes))
        ]
        pixels = image.reshape(channels, math.prod(sizes)).T
        return jnp.moveaxis(read_pixels(pixels, sizes, axes), -1, 0)

    return jax.vmap(one_image)(x, grid)


@converter(
    aten.grid_sampler_2d_backward.default,
    aten.grid_sampler_3d_backward.default,
    aten._grid_sampler_2d_cpu_fallback_backward.default,
)
def grid_sample_backward(
    ctx: Context, grad: Array, x: Array, grid: Array, *settings: Any
) -> tuple[Array | None, ...]:
    _, pull = jax.vjp(lambda *pair: grid_sample(ctx, *pair, *settings[:3]), widen(x), widen(grid))
    return as_results(ctx, pull(widen(grad)))


@converter(aten.cudnn_grid_sampler_backward.default)
def cudnn_grid_sample_backward(
    ctx: Context, x: Array, grid: Array, grad: Array
) -> tuple[Array | None, ...]:
    return grid_sample_backward(ctx, grad, x, grid, LINEAR, ZEROS, True)
