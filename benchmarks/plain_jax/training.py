"""A loss and two optimizers, as Optax writes them. State has the weights' dtype, as in torch."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def cross_entropy(logits: Array, labels: Array) -> Array:
    """The mean over the labels that are not negative."""
    logits, counted = logits.astype(jnp.float32), labels >= 0
    picked = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return jnp.where(counted, jax.nn.logsumexp(logits, -1) - picked, 0).sum() / counted.sum()


def adamw(weights: Any, grads: Any, state: Any, rate: Array) -> tuple[Any, Any]:
    count, first, second = state
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
    count += 1

    def updated(weight: Array, m: Array, v: Array) -> Array:
        step = m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
        return (weight - rate * (step + 0.01 * weight)).astype(weight.dtype)

    return jax.tree.map(updated, weights, first, second), (count, first, second)


def sgd(weights: Any, grads: Any, momenta: Any, rate: Array) -> tuple[Any, Any]:
    momenta = jax.tree.map(lambda m, g: 0.9 * m + g, momenta, grads)
    return jax.tree.map(lambda w, m: (w - rate * m).astype(w.dtype), weights, momenta), momenta
