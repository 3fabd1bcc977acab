"""The flash, memory-efficient and cuDNN attention ops that tracing on CUDA emits.

They compute one thing, and differ in layout, in where a causal mask starts, and in the names of
their arguments. The seed that each returns for its backward op holds our own dropout seed.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.attention import cudnn
from torch2xla.converters.attention.dot_product import attend, attend_backward
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widened
from torch2xla.converters.nn.dropout import keep_mask, keep_scale
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.results import as_results
from torch2xla.converters.spatial.windows import pad_axis
from torch2xla.graph.ops import arguments

Named = dict[str, Any]

_BOTTOM_RIGHT = 2  # of custom_mask_type, whose 1 is top left
_UNSUPPORTED = (
    *("cu_seqlens_q", "cu_seqlens_k", "seqlen_k", "window_size"),
    *("cum_seq_q", "cum_seq_k", "seqused_k", "alibi_slopes", "block_table"),
)


@dataclass(frozen=True)
class Kernel:
    heads_first: bool
    # Flash attention lines the last query up with the last key; the others, the first ones.
    bottom_right: bool
    seed_result: int

    def to_heads_first(self, x: Array) -> Array:
        """Also the way back."""
        return x if self.heads_first else x.swapaxes(1, 2)


def _named(ctx: Context, args: Any, kwargs: Named) -> Named:
    defaults = arguments(ctx.node)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _unsupported(ctx: Context, *args: Any, **kwargs: Any) -> str | None:
    named = _named(ctx, args, kwargs)
    if named.get("return_debug_mask"):
        return "the debug mask is a detail of torch's kernel"
    given = [name for name in _UNSUPPORTED if named.get(name) is not None]
    return f"{given[0]} is not supported" if given else None


def _masks(kernel: Kernel, named: Named, query: Array, key: Array) -> tuple[Array | None, bool]:
    """An additive mask, or else whether the plain causal mask of a square applies."""
    bias = named.get("attn_bias", named.get("bias"))
    causal = bool(named.get("is_causal") or named.get("custom_mask_type"))
    left, right = (named.get(f"window_size_{side}") for side in ("left", "right"))
    left, right = (None if size is None or size < 0 else size for size in (left, right))
    shape = query.shape[2], key.shape[2]
    if left is None and right is None and (not causal or (bias is None and shape[0] == shape[1])):
        return bias, causal
    ahead = lax.broadcasted_iota(np.int32, shape, 1) - lax.broadcasted_iota(np.int32, shape, 0)
    if kernel.bottom_right or named.get("custom_mask_type") == _BOTTOM_RIGHT:
        ahead -= cast(shape[1] - shape[0], np.int32)
    right = 0 if causal else right
    visible = (True if right is None else ahead <= right) & (
        True if left is None else ahead >= -left
    )
    return jnp.where(visible, cast(0, query.dtype) if bias is None else bias, -np.inf), False


def _dropout(ctx: Context, seed: Array, p: float, query: Array, key: Array) -> Array | None:
    if not p:
        return None
    rng = jax.random.key(seed.ravel()[0].astype(np.uint32))
    keep = keep_mask(ctx, rng, (*query.shape[:3], key.shape[2]), p)
    return cast(keep, widened(query.dtype)) * keep_scale(p)


def _is_fused(ctx: Context, named: Named, query: Array, value: Array, mask: Array | None) -> bool:
    fits = not named["dropout_p"] and cudnn.fits_kernel(query, value, mask is not None)
    return fits and cudnn.has_kernel(ctx)


def forward(kernel: Kernel, ctx: Context, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    named = _named(ctx, args, kwargs)
    query, key, value = map(kernel.to_heads_first, args[:3])
    mask, causal = _masks(kernel, named, query, key)
    seed_spec, p, scale = ctx.out[kernel.seed_result], named["dropout_p"], named["scale"]
    seed = jax.random.bits(ctx.rng_key(), (), np.uint32) if p else jnp.zeros((), np.uint32)
    logsumexp: Any
    if _is_fused(ctx, named, query, value, mask):
        out, logsumexp = cudnn.fused_attention(query, key, value, mask, causal, scale, True)
    else:
        dropout = _dropout(ctx, seed, p, query, key)
        out, logsumexp = attend(ctx, query, key, value, mask, causal, scale, dropout)

    # The efficient kernel pads its rows to a multiple of 32, and cuDNN adds a dimension.
    rows = ctx.out[1].shape
    results: list[Any] = [None] * len(ctx.out)
    results[0] = kernel.to_heads_first(out)
    results[1] = pad_axis(logsumexp, 2, 0, rows[2] - query.shape[2], np.inf).reshape(rows)
    results[kernel.seed_result] = jnp.broadcast_to(seed, seed_spec.shape)
    return as_results(ctx, results)


def _summed_to(grad: Array, shape: tuple[Any, ...]) -> Array:
    padded = (1,) * (grad.ndim - len(shape)) + shape
    return grad.sum([axis for axis, size in enumerate(padded) if size == 1]).reshape(shape)


def backward(kernel: Kernel, ctx: Context, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    named = _named(ctx, args, kwargs)
    grad, query, key, value, out = map(kernel.to_heads_first, (*args[:4], named["out"]))
    mask, causal = _masks(kernel, named, query, key)
    scale, bias = named["scale"], named.get("attn_bias", named.get("bias"))
    wants_bias = bias is not None and len(ctx.out) > 3 and ctx.out[3] is not None
    if _is_fused(ctx, named, query, value, mask) and not wants_bias:
        _, pull = jax.vjp(
            lambda q, k, v: cudnn.fused_attention(q, k, v, mask, causal, scale, False)[0],
            *(query, key, value),
        )
        return as_results(ctx, list(map(kernel.to_heads_first, pull(grad))))

    logsumexp = named["logsumexp"]
    logsumexp = logsumexp.reshape(logsumexp.shape[:3])[:, :, : query.shape[2]]
    seed: Any = named.get("philox_seed", named.get("rng_state"))
    dropout = _dropout(ctx, seed, named["dropout_p"], query, key)
    *grads, score_grad = attend_backward(
        ctx, grad, query, key, value, out, logsumexp, mask, causal, scale, dropout
    )
    bias_grad = [_summed_to(score_grad, ctx.out[3].shape)] if wants_bias else []
    return as_results(ctx, [*map(kernel.to_heads_first, grads), *bias_grad])


_KERNELS = {
    "_scaled_dot_product_flash_attention": Kernel(True, bottom_right=True, seed_result=6),
    "_scaled_dot_product_efficient_attention": Kernel(True, bottom_right=False, seed_result=2),
    "_scaled_dot_product_cudnn_attention": Kernel(True, bottom_right=False, seed_result=6),
    "_flash_attention_forward": Kernel(False, bottom_right=True, seed_result=2),
    "_efficient_attention_forward": Kernel(False, bottom_right=False, seed_result=2),
}
for _name, _kernel in _KERNELS.items():
    _backward = getattr(aten, _name.removesuffix("_forward") + "_backward")
    converter(getattr(aten, _name).default, rejects=_unsupported)(partial(forward, _kernel))
    converter(_backward.default, rejects=_unsupported)(partial(backward, _kernel))
