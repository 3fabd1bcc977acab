"""Softmax and log-softmax."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import axes_of
from torch2xla.converters.context import Context
from torch2xla.converters.registry import aten, converter

# A last axis of at least this length, in an array of at least this size, is folded first.
MIN_FOLDED_LENGTH, MIN_FOLDED_SIZE = 128, 2**16


def row_sum(ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return _reduced(ctx, x, axes, lax.add, 0)


def row_peak(ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return _reduced(ctx, lax.stop_gradient(x), axes, lax.max, -np.inf)


def _reduced(
    ctx: Context, x: Array, axes: tuple[int, ...], combine: Callable[..., Array], neutral: float
) -> Array:
    """XLA's CPU reduction along a row takes one entry at a time. Combining slices takes vectors."""

    def plain(part: Array) -> Array:
        return lax.expand_dims(lax.reduce(part, np.array(neutral, x.dtype), combine, axes), axes)

    if ctx.platform != "cpu" or ctx.target.sharded or axes != (x.ndim - 1,):
        return plain(x)
    is_static = all(isinstance(size, int) for size in x.shape)
    if not is_static or x.shape[-1] < MIN_FOLDED_LENGTH or x.size < MIN_FOLDED_SIZE:
        return plain(x)
    folds = 16 if x.shape[-1] >= 4 * MIN_FOLDED_LENGTH else 8
    width, left_over = divmod(x.shape[-1], folds)
    slices = (lax.slice_in_dim(x, i * width, (i + 1) * width, axis=-1) for i in range(folds))
    result = plain(lax.optimization_barrier(reduce(combine, slices)))
    return combine(result, plain(x[..., -left_over:])) if left_over else result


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
