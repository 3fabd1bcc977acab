"""The few sizes that prompts, batches and caches are padded to.

A cache lives through many calls, so it is padded once here, and not by the backend at each call.
"""

from __future__ import annotations

from typing import Any

import torch

from torch2xla._compat._torch import pytree
from torch2xla.runtime.sizes.ladder import fixed_rung, rung

MIN_PROMPT = 16
# Where each length multiplies the programs: encoder inputs, and later turns of a chat.
MIN_COARSE_PROMPT = 64
MIN_CAPACITY = 128
# A cache that the caller keeps will grow with each turn, and each capacity has its own programs.
MIN_KEPT_CAPACITY = 512
# A cache starts with room for at most this many new tokens, however high the length limit is.
MAX_RESERVED = 512


def prompt_bucket(length: int, smallest: int) -> int:
    """A power of two, or above 128 halfway to one, so that long prompts waste under a third."""
    return max(fixed_rung(length, MIN_PROMPT), smallest)


def batch_bucket(rows: int) -> int:
    """A power of two, or above 8 halfway to one."""
    return fixed_rung(rows)


def with_rows(values: Any, rows: int, wanted: int) -> Any:
    """Lengthens each tensor that has a batch of `rows`, by repeating the last sequence."""

    def padded(x: torch.Tensor) -> torch.Tensor:
        return edge_padded(x, 0, wanted) if x.ndim > 1 and len(x) == rows else x

    return values if rows == wanted else pytree.tree_map_only(torch.Tensor, padded, values)


def capacity_bucket(length: int, is_kept: bool) -> int:
    return max(rung(length), MIN_KEPT_CAPACITY if is_kept else MIN_CAPACITY)


def zero_padded(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """A contiguous copy, lengthened along `dim`."""
    shape = list(tensor.shape)
    shape[dim] = size
    padded = tensor.new_zeros(shape)
    padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return padded


def edge_padded(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """Repeats the last entry, which as a token or a position is sure to be in range."""
    index = torch.arange(size, device=tensor.device).clamp_(max=tensor.shape[dim] - 1)
    return tensor.index_select(dim, index)
