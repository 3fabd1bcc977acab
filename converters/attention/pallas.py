"""JAX's flash attention kernel for TPUs. It would need a bias for every head, so it gets none."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from torch2xla._compat import _kernels
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import widen

NAME = "pallas"

_LANES = 128
_TILES = (512, 256, _LANES)


def takes(ctx: Context, query: Array, value: Array, has_bias: bool) -> bool:
    """Not float32, whose products the kernel would round."""
    if ctx.platform != "tpu" or not ctx.target.generation or has_bias:
        return False
    return (
        query.dtype == jnp.bfloat16
        and 0 not in (*query.shape, *value.shape)
        and query.shape[0] == value.shape[0]
        and query.shape[3] == value.shape[3] in (_LANES // 2, _LANES)
        and query.shape[2] % _LANES == value.shape[2] % _LANES == 0
    )


def _tile(query: Array, key: Array) -> int:
    return next(n for n in _TILES if query.shape[2] % n == key.shape[2] % n == 0)


def _per_query_head(query: Array, *arrays: Array) -> list[Array]:
    return [jnp.repeat(x, query.shape[1] // x.shape[1], 1) for x in arrays]


def forward(
    ctx: Context, query: Array, key: Array, value: Array, bias: None, *, causal: bool, scale: float
) -> tuple[Array, Array]:
    operands = (query, *_per_query_head(query, key, value))
    out, total, peak = _kernels.pallas_forward(operands, causal, scale, _tile(query, key))
    return out, peak + lax.log(total)


def backward(
    ctx: Context,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    bias: None,
    *,
    causal: bool,
    scale: float,
) -> tuple[Array, ...]:
    operands = (query, *_per_query_head(query, key, value))
    # It takes the weights as exp(score - peak) / total, which any such pair gives.
    saved = (out, jnp.ones_like(logsumexp), logsumexp)
    grads = _kernels.pallas_backward(grad, operands, saved, causal, scale, _tile(query, key))
    groups = (*key.shape[:2], -1, *key.shape[2:])
    return grads[0], *(widen(x).reshape(groups).sum(2) for x in grads[1:])
