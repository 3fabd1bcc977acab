"""Softmax and log-softmax."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import axes_of
from torch2xla.converters.context import Context
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.sums import folded


def row_sum(ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return lax.expand_dims(folded(ctx, x, axes, lax.add, lax.reduce_sum), axes)


def row_peak(ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    def peak(part: Array, axes: tuple[int, ...]) -> Array:
        return lax.reduce(part, np.array(-np.inf, x.dtype), lax.max, axes)  # also of an empty row

    return lax.expand_dims(folded(ctx, lax.stop_gradient(x), axes, lax.max, peak), axes)


def masked_exponentials(
    ctx: Context, x: Array, axes: tuple[int, ...]
) -> tuple[Array, Array, Array]:
    """exp(x - peak), its sum and the peak. A row that is all -inf gives zeros, one and zero."""
    peak = row_peak(ctx, x, axes)
    peak = jnp.where(peak == -np.inf, 0, peak)
    weights = lax.exp(x - peak)
    total = row_sum(ctx, weights, axes)
    return weights, jnp.where(total == 0, 1, total), peak


@converter(aten._softmax.default, promote=True)
def softmax(ctx: Context, x: Array, dim: int, half_to_float: bool) -> Array:
    axes = axes_of(x, dim)
    weights = lax.exp(x - row_peak(ctx, x, axes))
    return weights / row_sum(ctx, weights, axes)


@converter(aten._safe_softmax.default, promote=True)
def safe_softmax(ctx: Context, x: Array, dim: int, dtype: Any = None) -> Array:
    weights, total, _ = masked_exponentials(ctx, x, axes_of(x, dim))
    return weights / total


@converter(aten._log_softmax.default, promote=True)
def log_softmax(ctx: Context, x: Array, dim: int, half_to_float: bool) -> Array:
    axes = axes_of(x, dim)
    shifted = x - row_peak(ctx, x, axes)
    return shifted - lax.log(row_sum(ctx, lax.exp(shifted), axes))


@converter(aten._softmax_backward_data.default, promote=True)
def softmax_backward(ctx: Context, grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    return y * (grad - row_sum(ctx, grad * y, axes_of(y, dim)))


@converter(aten._log_softmax_backward_data.default, promote=True)
def log_softmax_backward(ctx: Context, grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    return grad - lax.exp(y) * row_sum(ctx, grad, axes_of(y, dim))
