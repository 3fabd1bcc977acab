"""torchvision's RoIAlign and deformable convolution, with backward."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.registry import OpName, converter
from torch2xla.converters.results import as_results
from torch2xla.converters.spatial.grid_sample import between, read_pixels
from torch2xla.converters.spatial.windows import pull_back

torchvision = OpName("torchvision")


def _roi_align(
    x: Array, rois: Array, scale: float, bins: tuple[int, int], samples: int, aligned: bool
) -> Array:
    images, channels, height, width = x.shape
    left, top, right, bottom = (rois[:, 1:] * scale - (0.5 if aligned else 0)).T

    def neighbours(start: Array, end: Array, count: int, size: Any) -> list[tuple[Array, Array]]:
        length = end - start if aligned else jnp.maximum(end - start, 1)
        steps = (jnp.arange(count * samples, dtype=x.dtype) + 0.5) / (count * samples)
        position, size = start[:, None] + steps * length[:, None], cast(size, x.dtype)
        # Samples up to one pixel outside the image read its edge.
        near = (position >= -1) & (position <= size)
        return [(p, jnp.where(near, w, 0)) for p, w in between(jnp.clip(position, 0, size - 1))]

    axes = [
        [(rois[:, :1, None], 1)],
        [(p[:, :, None], w[:, :, None]) for p, w in neighbours(top, bottom, bins[0], height)],
        [(p[:, None], w[:, None]) for p, w in neighbours(left, right, bins[1], width)],
    ]
    pixels = jnp.moveaxis(x, 1, -1).reshape(images * height * width, channels)
    read = read_pixels(pixels, (images, height, width), axes)
    read = read.reshape(rois.shape[0], bins[0], samples, bins[1], samples, channels)
    return jnp.moveaxis(read.mean((2, 4)), -1, 1)


def _samples_adaptively(*args: Any) -> str | None:
    return "with sampling_ratio <= 0 the work depends on the boxes" if args[-2] <= 0 else None


@converter(torchvision.roi_align.default, promote=True, rejects=_samples_adaptively)
def roi_align(
    ctx: Context, x: Array, rois: Array, scale: float, height: int, width: int, *sampling: Any
) -> Array:
    return _roi_align(x, rois, scale, (height, width), *sampling)


@converter(torchvision._roi_align_backward.default, promote=True, rejects=_samples_adaptively)
def roi_align_backward(ctx: Context, grad: Array, rois: Array, scale: float, *rest: Any) -> Array:
    x = jnp.zeros(ctx.out.shape, grad.dtype)
    return pull_back(lambda x: _roi_align(x, rois, scale, rest[:2], *rest[-2:]), x, grad)


@converter(torchvision.deform_conv2d.default, promote=True)
def deform_conv(
    ctx: Context, x: Array, weight: Array, offset: Array, mask: Array, bias: Array, *settings: Any
) -> Array:
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, use_mask = settings[6:]
    (batch, channels, *sizes), kernel, out = x.shape, weight.shape[2:], offset.shape[2:]
    grid = np.indices((*kernel, *out))

    def sample(image: Array, offset: Array) -> Array:
        axes = [
            between(
                offset[:, :, d]
                + cast(grid[d] * dilation[d] + grid[d + 2] * stride[d] - padding[d], x.dtype)
            )
            for d in range(2)
        ]
        return jnp.moveaxis(read_pixels(image.T, sizes, axes), -1, 0)

    columns = jax.vmap(jax.vmap(sample))(
        x.reshape(batch, offset_groups, channels // offset_groups, sizes[0] * sizes[1]),
        offset.reshape(batch, offset_groups, *kernel, 2, *out),
    )
    if use_mask:
        columns *= mask.reshape(batch, offset_groups, 1, *kernel, *out)
    columns = columns.reshape(batch, groups, channels // groups, *kernel, *out)
    filters = weight.reshape(groups, -1, *weight.shape[1:])
    result = jnp.einsum("gocij,ngcijyx->ngoyx", filters, columns)
    return result.reshape(batch, weight.shape[0], *out) + bias[:, None, None]


@converter(torchvision._deform_conv2d_backward.default)
def deform_conv_backward(ctx: Context, grad: Array, *args: Any) -> tuple[Array, ...]:
    _, pull = jax.vjp(lambda *arrays: deform_conv(ctx, *arrays, *args[5:]), *map(widen, args[:5]))
    return as_results(ctx, pull(widen(grad)))
