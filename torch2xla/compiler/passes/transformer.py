"""Decomposes the fused ops that `nn.MultiheadAttention` and its encoder layer use in inference."""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import Tensor

_KEY_PADDING = 1  # of mask_type; the other kinds of mask broadcast as they are


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        F.linear(*operands).unflatten(2, (heads, width // heads)).transpose(1, 2)
        for operands in zip(
            (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True
        )
    )
    scores = (q / math.sqrt(width // heads)) @ k.mT
    if mask is not None:
        # These kernels never add a mask: any value but zero hides the key.
        mask = mask[:, None, None] if mask_type == _KEY_PADDING and mask.ndim == 2 else mask
        scores = scores.masked_fill(mask != 0, -math.inf)
    weights = scores.softmax(3)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return out, None
    return out, weights.mean(1) if average_weights else weights


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        out, _ = multi_head_attention(x, x, x, width, heads, *weights, mask, False, True, mask_type)
        return out

    def feed_forward(x: Tensor) -> Tensor:
        hidden = (F.gelu if use_gelu else F.relu)(F.linear(x, up_weight, up_bias))
        return F.linear(hidden, down_weight, down_bias)

    for block, *norm in (
        (attend, norm1_weight, norm1_bias),
        (feed_forward, norm2_weight, norm2_bias),
    ):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), norm[0], norm[1], eps))
        else:
            x = F.layer_norm(x + block(x), (width,), norm[0], norm[1], eps)
    return x
