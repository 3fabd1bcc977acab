"""Pads the text that an encoder-decoder model reads, for its encoder and for its decoder."""

from __future__ import annotations

from typing import Any

import torch

from torch2xla._compat._torch import dynamo
from torch2xla.frontend.compiler import call
from torch2xla.generation.buckets import (
    MIN_COARSE_PROMPT,
    batch_bucket,
    edge_padded,
    prompt_bucket,
    with_rows,
    zero_padded,
)
from torch2xla.generation.programs import Programs
from torch2xla.generation.support import has_tensors, position_limit, why_not_static

# What the decoder is given of the encoder.
INPUTS = ("encoder_outputs", "attention_mask")


class PaddedEncoder:
    """Stands in for the model while transformers runs its encoder."""

    def __init__(self, wrapper: Any, programs: Programs) -> None:
        self._wrapper, self._programs = wrapper, programs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper, name)

    def get_encoder(self) -> Any:
        model, encoder = self._wrapper._orig_mod, self._wrapper.get_encoder()

        def run(**inputs: Any) -> Any:
            others = [v for k, v in inputs.items() if k not in ("input_ids", "attention_mask")]
            if inputs.get("input_ids") is None or has_tensors(others):
                return encoder(**inputs)
            return _run_padded(model, self._programs, inputs)

        run.forward = encoder.forward  # type: ignore[attr-defined]
        return run


def can_pad(model: Any) -> bool:
    return (
        model.main_input_name == "input_ids"
        and why_not_static(model) is None
        and not dynamo.has_users_hooks(model)
    )


def _bucket(model: Any, length: int) -> int:
    return min(prompt_bucket(length, MIN_COARSE_PROMPT), max(position_limit(model), length))


def _padded_mask(inputs: dict[str, Any], like: torch.Tensor, size: int) -> torch.Tensor:
    mask = inputs.get("attention_mask")
    mask = like.new_ones(like.shape[:2], dtype=torch.long) if mask is None else mask.long()
    return zero_padded(mask, 1, size)


def _run_padded(model: Any, programs: Programs, inputs: dict[str, Any]) -> Any:
    tokens = inputs["input_ids"]
    length = tokens.shape[1]
    size = _bucket(model, length)
    inputs["attention_mask"] = _padded_mask(inputs, tokens, size)
    inputs["input_ids"] = edge_padded(tokens, 1, size)
    rows = len(tokens)
    inputs = with_rows(dict(sorted(inputs.items())), rows, batch_bucket(rows))
    output = programs.bucketed(call, inputs)(model.get_encoder(), (), inputs)
    output.last_hidden_state = output.last_hidden_state[:rows, :length].contiguous()
    if output.get("hidden_states"):
        output.hidden_states = tuple(
            x if x is None else x[:rows, :length] for x in output.hidden_states
        )
    if output.get("attentions"):
        output.attentions = tuple(x[:rows, ..., :length, :length] for x in output.attentions)
    return output


def padded_for_decoder(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    output = inputs["encoder_outputs"]
    # Their shapes would otherwise select programs, and the decoder only passes them on.
    kept = {k: v for k, v in output.items() if k not in ("hidden_states", "attentions")}
    if model.main_input_name != "input_ids" or list(kept) != ["last_hidden_state"]:
        return {"encoder_outputs": type(output)(**kept)}
    states = output.last_hidden_state
    size = _bucket(model, states.shape[1])
    return {
        "encoder_outputs": type(output)(last_hidden_state=zero_padded(states, 1, size)),
        "attention_mask": _padded_mask(inputs, states, size),
    }
