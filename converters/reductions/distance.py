"""Pairwise p-norm distances, with backward."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch2xla.converters.context import Context
from torch2xla.converters.registry import aten, converter


def _norm(gaps: Array, p: float) -> Array:
    gaps = jnp.abs(gaps)
    if p == 0:
        return jnp.where(gaps > 0, 1, gaps).sum(-1)
    if p == 1:
        return gaps.sum(-1)
    if p == math.inf:
        # XLA's max can drop NaN.
        return jnp.where(jnp.isnan(gaps).any(-1), np.nan, gaps.max(-1, initial=0))
    total = (gaps * gaps if p == 2 else gaps**p).sum(-1)
    # Kept off zero, where the root's slope under jax.grad is infinite and torch's is 0.
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if p == 2 else safe ** (1 / p))


def _norm_gradient(grad: Array, gaps: Array, distance: Array, p: float) -> Array:
    grad, distance = grad[..., None], distance[..., None]
    if p == 0:
        return jnp.zeros_like(gaps)
    if p == 1:
        return grad * jnp.sign(gaps)
    if p == math.inf:
        return jnp.where(jnp.abs(gaps) == distance, grad * jnp.sign(gaps), 0)
    slope = gaps / distance if p == 2 else jnp.sign(gaps) * (jnp.abs(gaps) / distance) ** (p - 1)
    return jnp.where(gaps == 0, 0, grad * slope)


def _all_gaps(a: Array, b: Array) -> Array:
    return a[..., :, None, :] - b[..., None, :, :]


@converter(aten._cdist_forward.default, promote=True)
def cdist(ctx: Context, a: Array, b: Array, p: float, compute_mode: int | None) -> Array:
    return _norm(_all_gaps(a, b), p)


@converter(aten._cdist_backward.default, promote=True)
def cdist_backward(
    ctx: Context, grad: Array, a: Array, b: Array, p: float, distance: Array
) -> Array:
    if 0 in (a.size, b.size):
        return jnp.zeros(ctx.out.shape, a.dtype)
    return _norm_gradient(grad, _all_gaps(a, b), distance, p).sum(-2)


@converter(aten._pdist_forward.default, promote=True)
def pdist(ctx: Context, x: Array, p: float) -> Array:
    first, second = jnp.triu_indices(x.shape[0], 1)
    return _norm(x[first] - x[second], p)


@converter(aten._pdist_backward.default, promote=True)
def pdist_backward(ctx: Context, grad: Array, x: Array, p: float, distance: Array) -> Array:
    first, second = jnp.triu_indices(x.shape[0], 1)
    pulls = _norm_gradient(grad, x[first] - x[second], distance, p)
    return jnp.zeros_like(x).at[first].add(pulls).at[second].add(-pulls)
