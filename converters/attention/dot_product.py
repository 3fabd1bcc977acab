"""Scaled dot-product attention, over (batch, head, position, feature) arrays."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen, widened
from torch2xla.converters.nn.softmax import masked_exponentials, row_sum


def _contract(a: Array, a_axis: int, b: Array, b_axis: int) -> Array:
    dims = (((a_axis,), (b_axis,)), ((0, 1), (0, 1)))
    return lax.dot_general(cast(a, b.dtype), b, dims, preferred_element_type=widened(b.dtype))


def _by_key_head(x: Array, key: Array) -> Array:
    """Stacks the query heads that share a key head, so that keys are never repeated."""
    batch, heads, length, width = x.shape
    return x.reshape(batch, key.shape[1], heads // key.shape[1] * length, width)


def _scale(query: Array, scale: float | None) -> Array:
    dtype = widened(query.dtype)
    if scale is None and isinstance(width := query.shape[-1], int):
        scale = 1 / math.sqrt(max(width, 1))
    return lax.rsqrt(cast(query.shape[-1], dtype)) if scale is None else cast(scale, dtype)


def _scores(
    query: Array, key: Array, mask: Array | None, causal: bool, scale: float | None
) -> Array:
    shape = (*query.shape[:3], key.shape[2])
    factor = _scale(query, scale)
    if query.dtype == factor.dtype:  # saves a pass over the scores, where it costs no precision
        scores = _contract(_by_key_head(query * factor, key), 3, key, 3).reshape(shape)
    else:
        scores = _contract(_by_key_head(query, key), 3, key, 3).reshape(shape) * factor
    if mask is not None:
        is_flags = mask.dtype == np.bool_
        scores = jnp.where(mask, scores, -np.inf) if is_flags else scores + cast(mask, scores.dtype)
    if causal:
        rows, columns = (lax.broadcasted_iota(np.int32, shape[2:], axis) for axis in (0, 1))
        scores = jnp.where(rows >= columns, scores, -np.inf)
    return scores


def attend(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: Array | None = None,
) -> tuple[Array, Array]:
    """The output and each row's log-sum-exp, widened. A fully masked row gives zeros for both.

    `mask` is boolean or additive, `causal` aligns top left, and `dropout` multiplies the weights.
    """
    weights, total, peak = masked_exponentials(ctx, _scores(query, key, mask, causal, scale), (3,))
    weights = weights if dropout is None else weights * dropout
    out = _contract(_by_key_head(weights, value), 3, value, 2)
    out = out.reshape(*query.shape[:3], value.shape[3]) / total
    return out, (peak + lax.log(total))[..., 0]


def attend_backward(
    ctx: Context,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: Array | None = None,
) -> tuple[Array, Array, Array, Array]:
    """The gradients of the query, key, value and scores (so of an additive mask), widened."""
    scores = _scores(query, key, mask, causal, scale)
    if logsumexp.dtype == scores.dtype:
        weights = lax.exp(scores - logsumexp[..., None])
    else:  # torch 2.11 traces it as float32 for float64 inputs too
        weights, total, _ = masked_exponentials(ctx, scores, (3,))
        weights = weights / total
    grad_rows = _by_key_head(grad, key)
    grad_weights = _contract(grad_rows, 3, value, 3).reshape(weights.shape)
    dropped = weights
    if dropout is not None:
        dropped, grad_weights = weights * dropout, grad_weights * dropout
    grad_scores = weights * (grad_weights - row_sum(ctx, widen(grad) * widen(out), (3,)))
    scaled = _by_key_head(grad_scores * _scale(query, scale), key)
    return (
        _contract(scaled, 3, key, 2).reshape(query.shape),
        _contract(scaled, 2, _by_key_head(query, key), 2),
        _contract(_by_key_head(dropped, key), 2, grad_rows, 2),
        grad_scores,
    )
