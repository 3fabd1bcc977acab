"""Pads prompts, batches and caches to the rungs of the ladder of sizes.

A cache lives through many calls, so it is padded once here, and not by the backend at each call.
Tokens are padded on the right, so each has the position and the cache slot that it has in eager.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch2xla._compat._torch import pytree
from torch2xla.runtime.sizes.ladder import fixed_rung, rung

MIN_PROMPT = 16
# Where each length multiplies the programs: encoder inputs, and later turns of a chat.
MIN_COARSE_PROMPT = 64
MIN_CAPACITY = 128
# A cache that the caller keeps will grow with each turn, and each capacity has its own programs.
MIN_KEPT_CAPACITY = 512


class Names(NamedTuple):
    """What a model calls its decoder's inputs."""

    ids: str
    embeds: str
    mask: str
    positions: str

    @property
    def token_dims(self) -> dict[str, int]:
        """Of each input but the mask, the dimension that has an entry for each new token."""
        return {self.ids: 1, self.embeds: 1, self.positions: -1, "token_type_ids": 1}


DECODER_ONLY = Names("input_ids", "inputs_embeds", "attention_mask", "position_ids")
ENCODER_DECODER = Names(*(f"decoder_{name}" for name in DECODER_ONLY))


def prompt_size(length: int, is_coarse: bool = False) -> int:
    return max(fixed_rung(length, MIN_PROMPT), MIN_COARSE_PROMPT * is_coarse)


def cache_size(length: int, is_kept: bool) -> int:
    return rung(length, smallest=MIN_KEPT_CAPACITY if is_kept else MIN_CAPACITY)


def pad_tokens(inputs: dict[str, Any], names: Names, length: Tensor, size: int) -> None:
    """Lengthens the new tokens, of which `length` are real, to `size`."""
    for name, dim in names.token_dims.items():
        if inputs.get(name) is not None:
            inputs[name] = edge_padded(inputs[name], dim, size)
    if "logits_to_keep" in inputs:
        inputs["logits_to_keep"] = (length - 1).view(1) if inputs["logits_to_keep"] == 1 else 0


def with_rows(values: Any, rows: int, wanted: int) -> Any:
    """Lengthens each tensor that has a batch of `rows`, by repeating the last sequence."""

    def padded(x: Tensor) -> Tensor:
        return edge_padded(x, 0, wanted) if x.ndim > 1 and len(x) == rows else x

    return values if rows == wanted else pytree.tree_map_only(Tensor, padded, values)


def zero_padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    """A contiguous copy, lengthened along `dim`."""
    shape = list(tensor.shape)
    shape[dim] = size
    padded = tensor.new_zeros(shape)
    padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return padded


def edge_padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Repeats the last entry, which as a token or a position is sure to be in range."""
    index = torch.arange(size, device=tensor.device).clamp_(max=tensor.shape[dim] - 1)
    return tensor.index_select(dim, index)
