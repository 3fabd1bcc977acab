"""cuDNN's fused attention kernel, which never holds the whole matrix of scores."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla._compat import _jax
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen

_MAX_HEAD_WIDTH = 128
# Added to a score, anything below this leaves no trace of it in float32.
_SWALLOWS_SCORES = -(2.0**30)


def has_kernel(ctx: Context) -> bool:
    on_one_gpu = ctx.platform == "cuda" and not ctx.target.sharded
    return on_one_gpu and _jax.cudnn.check_compute_capability("8.0")


def fits_kernel(query: Array, value: Array, has_bias: bool) -> bool:
    """What cuDNN takes on every supported card, both forward and backward."""
    if not all(isinstance(size, int) and size > 0 for size in (*query.shape, *value.shape)):
        return False
    width = query.shape[3]
    return (
        query.dtype in (jnp.float16, jnp.bfloat16)
        and query.shape[0] == value.shape[0]
        and width == value.shape[3]
        and width <= _MAX_HEAD_WIDTH
        and width % 8 == 0
        and not (has_bias and (query.shape[2] % 2 or value.shape[2] % 2))
    )


def fused_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    causal: bool,
    scale: float | None,
    with_logsumexp: bool,
) -> tuple[Array, Array | None]:
    """As `attend`, for a bias or a square causal mask. JAX differentiates only the output alone."""
    if bias is not None:
        # The kernel gives NaN for a row that is all -inf, or all so low that it overflows there.
        bias = jnp.broadcast_to(
            bias, jnp.broadcast_shapes(bias.shape, (1, 1, query.shape[2], key.shape[2]))
        )
        peak = widen(bias).max(3, keepdims=True)
        empty, level = peak == -np.inf, peak < _SWALLOWS_SCORES
        shifted = jnp.where(empty, 0, widen(bias) - jnp.where(level, peak, 0))
        bias = cast(jnp.maximum(shifted, _SWALLOWS_SCORES), query.dtype)
        query = jnp.where(level, 0, query)
    result = _jax.cudnn.dot_product_attention(
        query.swapaxes(1, 2),
        key.swapaxes(1, 2),
        value.swapaxes(1, 2),
        bias,
        scale=1 / math.sqrt(query.shape[3]) if scale is None else scale,
        mask_type=_jax.cudnn.MaskType.CAUSAL if causal else _jax.cudnn.MaskType.NO_MASK,
        return_residual=with_logsumexp,
    )
    out, logsumexp = result if with_logsumexp else (result, None)
    out = lax.transpose(out, (0, 2, 1, 3))
    if bias is None:
        return out, logsumexp
    if logsumexp is not None:
        logsumexp = jnp.where(empty[..., 0], 0, logsumexp + jnp.where(level, peak, 0)[..., 0])
    return jnp.where(empty, 0, out), logsumexp
