"""cuDNN's fused attention kernel, which never holds the whole matrix of scores."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch2xla._compat import _kernels
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen

NAME = "cudnn"

_MAX_HEAD_WIDTH = 128
# Added to a score, anything below this leaves no trace of it in float32.
_SWALLOWS_SCORES = -(2.0**30)


def has_kernel(ctx: Context) -> bool:
    target = ctx.target
    if target.platform != "cuda" or target.generation:
        return target.platform == "cuda" and target.generation >= 8
    # The function is JAX's to place. A model on the CPU may be exported, which the kernel cannot.
    is_on_card = ctx.spec("query").device.type == "cuda" and not target.sharded
    return is_on_card and _kernels.cudnn.check_compute_capability("8.0")


def takes(ctx: Context, query: Array, value: Array, has_bias: bool) -> bool:
    """What cuDNN takes on every supported card, both forward and backward."""
    if not all(isinstance(size, int) and size > 0 for size in (*query.shape, *value.shape)):
        return False
    lengths, width = (query.shape[2], value.shape[2]), query.shape[3]
    return (
        query.dtype in (jnp.float16, jnp.bfloat16)
        and query.shape[0] == value.shape[0]
        and width == value.shape[3]
        and width <= _MAX_HEAD_WIDTH
        and width % 8 == 0
        # torch never gives it a single key. A single query's scores are small in any case.
        and min(lengths) > 1
        and not (has_bias and any(length % 2 for length in lengths))
        and has_kernel(ctx)
    )


class _Tamed(NamedTuple):
    """The kernel gives NaN for a row that is all -inf, or all so low that it overflows there."""

    bias: Array
    # The rows that see no key, and those whose scores count for nothing, which include them.
    empty: Array
    level: Array
    peak: Array

    @classmethod
    def of(cls, bias: Array, query: Array, key: Array) -> _Tamed:
        shape = jnp.broadcast_shapes(bias.shape, (1, 1, query.shape[2], key.shape[2]))
        peak = widen(bias).max(3, keepdims=True)
        empty, level = peak == -np.inf, peak < _SWALLOWS_SCORES
        shifted = jnp.where(empty, 0, widen(bias) - jnp.where(level, peak, 0))
        bias = cast(jnp.maximum(shifted, _SWALLOWS_SCORES), query.dtype)
        return cls(jnp.broadcast_to(bias, shape), empty, level, peak)


def forward(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    *,
    causal: bool,
    scale: float,
) -> tuple[Array, Array]:
    """As `attend`, for a bias or a square causal mask."""
    if bias is not None:
        bias, empty, level, peak = _Tamed.of(bias, query, key)
        query = jnp.where(level, 0, query)
    run = _kernels.cudnn_forward if ctx.target.generation else _kernels.cudnn_under_jax
    out, logsumexp = run(*(x.swapaxes(1, 2) for x in (query, key, value)), bias, causal, scale)
    out = out.swapaxes(1, 2)
    if bias is None:
        return out, logsumexp
    logsumexp = jnp.where(empty[..., 0], 0, logsumexp + jnp.where(level, peak, 0)[..., 0])
    return jnp.where(empty, 0, out), logsumexp


def backward(
    ctx: Context,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    bias: Array | None,
    *,
    causal: bool,
    scale: float,
) -> tuple[Array, ...]:
    """The gradients of the query, key and value, from what the forward saved."""
    # A padded row has +inf, so that its weights are zero. This does as well, and cannot give NaN.
    logsumexp = jnp.minimum(logsumexp, -_SWALLOWS_SCORES)
    if bias is not None:
        bias, empty, level, _ = _Tamed.of(bias, query, key)
        query, grad = jnp.where(level, 0, query), jnp.where(empty, 0, grad)
        # The kernel's own sum for such a row was lost in the peak, and depends on the bias alone.
        logsumexp = jnp.where(level[..., 0], jax.nn.logsumexp(widen(bias), 3), logsumexp)
    arrays = (x.swapaxes(1, 2) for x in (grad, query, key, value, out))
    grads = _kernels.cudnn_backward(*arrays, logsumexp, bias, causal, scale)
    query_grad, *others = (x.swapaxes(1, 2) for x in grads)
    return query_grad if bias is None else jnp.where(level, 0, query_grad), *others
