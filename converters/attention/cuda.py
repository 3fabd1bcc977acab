"""The flash, memory-efficient and cuDNN attention ops that tracing on CUDA emits.

They compute one thing, and differ in layout, in where a causal mask starts, and in the names of
their arguments. The seed that each returns for its backward op holds our own dropout seed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch2xla.converters.attention.forms import Attention, Band
from torch2xla.converters.attention.masks import Mask
from torch2xla.converters.context import Context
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


def _band(kernel: Kernel, named: Named, queries: Any, keys: Any) -> Band | None:
    left, right = (named.get(f"window_size_{side}") for side in ("left", "right"))
    left, right = (None if size is None or size < 0 else size for size in (left, right))
    if named.get("is_causal") or named.get("custom_mask_type"):
        right = 0
    if left is None and right is None:
        return None
    is_aligned_last = kernel.bottom_right or named.get("custom_mask_type") == _BOTTOM_RIGHT
    shift = keys - queries if is_aligned_last else 0
    return Band(None if left is None else shift - left, None if right is None else shift + right)


def _attention(kernel: Kernel, ctx: Context, named: Named, seed: Array) -> Attention:
    query, key, value = (kernel.to_heads_first(named[name]) for name in ("query", "key", "value"))
    name = next((name for name in ("attn_bias", "bias") if named.get(name) is not None), None)
    mask = None if name is None else Mask(ctx, name)
    band = _band(kernel, named, query.shape[2], key.shape[2])
    p = named["dropout_p"]
    return Attention(ctx, query, key, value, named["scale"], mask, band, p, p and seed.ravel()[0])


def forward(kernel: Kernel, ctx: Context, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    named = _named(ctx, args, kwargs)
    seed_spec, p = ctx.out[kernel.seed_result], named["dropout_p"]
    seed = jax.random.bits(ctx.rng_key(), (), np.uint32) if p else jnp.zeros((), np.uint32)
    out, logsumexp = _attention(kernel, ctx, named, seed).forward()

    # The efficient kernel pads its rows to a multiple of 32, and cuDNN adds a dimension.
    rows = ctx.out[1].shape
    results: list[Any] = [None] * len(ctx.out)
    results[0] = kernel.to_heads_first(out)
    results[1] = pad_axis(logsumexp, 2, 0, rows[2] - out.shape[2], np.inf).reshape(rows)
    results[kernel.seed_result] = jnp.broadcast_to(seed, seed_spec.shape)
    return as_results(ctx, results)


def backward(kernel: Kernel, ctx: Context, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    named = _named(ctx, args, kwargs)
    grad, out = map(kernel.to_heads_first, (args[0], named["out"]))
    seed: Any = named.get("philox_seed", named.get("rng_state"))
    attention = _attention(kernel, ctx, named, seed)
    bias = ctx.out[3] if attention.mask is not None and len(ctx.out) > 3 else None
    attention = replace(attention, mask_needs_gradient=bias is not None)
    logsumexp = named["logsumexp"]
    logsumexp = logsumexp.reshape(logsumexp.shape[:3])[:, :, : out.shape[2]]
    grads = attention.backward(grad, out, logsumexp, () if bias is None else bias.shape)
    return as_results(ctx, [*map(kernel.to_heads_first, grads[:3]), *grads[3:]])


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
