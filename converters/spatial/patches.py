"""im2col and col2im, which are `unfold` and `fold`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch2xla.converters.context import Context
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.spatial.windows import (
    MAX_UNROLLED_TAPS,
    per_axis,
    pull_back,
    sliding_windows,
)

Ints = Sequence[int]


@converter(aten.im2col.default)
def im2col(
    ctx: Context, x: Array, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Array:
    settings = (per_axis(v, 2) for v in (kernel_size, dilation, padding, stride))
    counts = [
        (size + 2 * p - d * (k - 1) - 1) // s + 1
        for size, k, d, p, s in zip(x.shape[-2:], *settings, strict=True)
    ]
    windows = sliding_windows(2, x.shape, counts, kernel_size, stride, padding, dilation)
    *batch, channels = x.shape[:-2]
    for window in reversed(windows):
        if window.tiles or window.taps > MAX_UNROLLED_TAPS:
            x = window.stacked(x, 0)
        else:
            x = jnp.stack(window.shifted(x, 0), window.axis + 1)
    x = jnp.moveaxis(x, (-3, -1), (-4, -3))
    return x.reshape(*batch, channels * math.prod(w.taps for w in windows), math.prod(counts))


def _adds_booleans(ctx: Context, x: Any, *_: Any) -> str | None:
    return "booleans have no gradient to transpose" if x.dtype == torch.bool else None


@converter(aten.col2im.default, promote=True, rejects=_adds_booleans)
def col2im(ctx: Context, columns: Array, output_size: Ints, *settings: Ints) -> Array:
    image = jnp.zeros(ctx.out.shape, columns.dtype)
    return pull_back(lambda x: im2col(ctx, x, *settings), image, columns)
