"""Softmax and log-softmax."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import axes_of
from torch2xla.converters.context import Context
from torch2xla.converters.registry import aten, converter


def row_sum(x: Array, axes: tuple[int, ...]) -> Array:
    return lax.expand_dims(lax.reduce_sum(x, axes), axes)


def row_peak(x: Array, axes: tuple[int, ...]) -> Array:
    peak = lax.reduce(lax.stop_gradient(x), np.array(-np.inf, x.dtype), lax.max, axes)
    return lax.expand_dims(peak, axes)


def masked_exponentials(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """exp(x - peak), its sum and the peak. A row that is all -inf gives zeros, one and zero."""
    peak = row_peak(x, axes)
    peak = jnp.where(peak == -np.inf, 0, peak)
    weights = lax.exp(x - peak)
    total = row_sum(weights, axes)
    return weights, jnp.where(total == 0, 1, total), peak


@converter(aten._softmax.default, promote=True)
def softmax(ctx: Context, x: Array, dim: int, half_to_float: bool) -> Array:
    axes = axes_of(x, dim)
    weights = lax.exp(x - row_peak(x, axes))
    return weights / row_sum(weights, axes)


@converter(aten._safe_softmax.default, promote=True)
def safe_softmax(ctx: Context, x: Array, dim: int, dtype: Any = None) -> Array:
    weights, total, _ = masked_exponentials(x, axes_of(x, dim))
    return weights / total


@converter(aten._log_softmax.default, promote=True)
def log_softmax(ctx: Context, x: Array, dim: int, half_to_float: bool) -> Array:
    axes = axes_of(x, dim)
    shifted = x - row_peak(x, axes)
    return shifted - lax.log(row_sum(lax.exp(shifted), axes))


@converter(aten._softmax_backward_data.default, promote=True)
def softmax_backward(ctx: Context, grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    return y * (grad - row_sum(grad * y, axes_of(y, dim)))


@converter(aten._log_softmax_backward_data.default, promote=True)
def log_softmax_backward(ctx: Context, grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    return grad - lax.exp(y) * row_sum(grad, axes_of(y, dim))
