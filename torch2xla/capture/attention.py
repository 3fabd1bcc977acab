"""Keeps attention whole for an accelerator, in the cases that torch's CPU kernel does not take.

Traced with CPU tensors, those become plain products, whose scores are all saved for the backward.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch2xla._compat._torch import has_tangent, transforms_active
from torch2xla.compiler.targets.discovery import CPU
from torch2xla.compiler.targets.placement import placement_for
from torch2xla.options import Options

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def replacements(options: Options) -> dict[Any, Callable[..., Any]]:
    """None under `verify`, since PyTorch cannot run the op for dropout on the CPU."""
    placement = placement_for(options, CPU)
    if placement is None or placement.platform == "cpu" or options.verify:
        return {}
    return {F.scaled_dot_product_attention: whole_attention}


def whole_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands = [query, key, value]
    if query.is_cpu and torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        query, key, value, attn_mask = (  # type: ignore[assignment]
            x.to(dtype) if x is not None and x.dtype in _DTYPES else x
            for x in (*operands, attn_mask)
        )
    is_plain = _is_plain(query, key, value, attn_mask, is_causal, enable_gqa)
    if is_plain and isinstance(dropout_p, float) and 0 < dropout_p < 1:
        return _with_dropout(query, key, value, attn_mask, dropout_p, is_causal, scale)
    if is_plain and attn_mask is not None and attn_mask.ndim == 3:
        attn_mask = attn_mask[None]
    width = value.shape[-1]
    is_narrow = is_plain and width < query.shape[-1]  # as in latent attention
    value = F.pad(value, (0, query.shape[-1] - width)) if is_narrow else value
    out = F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return out[..., :width].contiguous() if is_narrow else out


def _is_plain(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, grouped: bool
) -> bool:
    """Anything else is left to torch, which also raises for bad arguments."""
    operands = (query, key, value)
    if transforms_active() or has_tangent([*operands, mask]) or query.dtype not in _DTYPES:
        return False
    if any(x.is_nested or not x.is_cpu or x.ndim != 4 or x.dtype != query.dtype for x in operands):
        return False
    if any(x.numel() == 0 for x in operands) or key.shape[:3] != value.shape[:3]:
        return False
    if mask is not None:
        if causal or mask.dtype not in (torch.bool, query.dtype) or not 2 <= mask.ndim <= 4:
            return False
        scores = (*query.shape[:3], key.shape[2])
        if not all(n == 1 or n == m for n, m in zip(mask.shape[::-1], scores[::-1], strict=False)):
            return False
    heads_suit = query.shape[1] % key.shape[1] == 0 if grouped else query.shape[1] == key.shape[1]
    return bool(heads_suit and query.shape[0] == key.shape[0] and query.shape[3] == key.shape[3])


def _with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """Through a CUDA kernel's op, of which tracing needs only the shapes and the derivative."""
    if query.shape[1] != key.shape[1]:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), -torch.inf)
        mask = mask.expand(*query.shape[:3], key.shape[2])
    op = torch.ops.aten._scaled_dot_product_efficient_attention
    # Eager's result is contiguous here.
    return op(query, key, value, mask, True, p, causal, scale=scale)[0].contiguous()
