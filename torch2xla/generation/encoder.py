"""Pads the text that an encoder-decoder model reads, for its encoder and for its decoder."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from torch2xla._compat._transformers import RUN_ENCODER, is_stock
from torch2xla.capture.dynamo.compiler import call
from torch2xla.generation.evidence import Axis, Evidence, Unproved
from torch2xla.generation.padding import edge_padded, prompt_size, with_rows, zero_padded
from torch2xla.generation.programs import Programs, Request
from torch2xla.generation.support import has_tensors, position_limit, why_not_static
from torch2xla.runtime.sizes.ladder import fixed_rung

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
            if inputs.get("input_ids") is not None and not has_tensors(others):
                evidence = self._programs.evidence(model)
                while _may_pad(inputs["input_ids"], evidence):
                    with suppress(Unproved):
                        return _run_padded(model, self._programs, evidence, dict(inputs))
            return encoder(**inputs)

        run.forward = encoder.forward  # type: ignore[attr-defined]
        return run


def can_pad(model: Any) -> bool:
    return (
        model.main_input_name == "input_ids"
        and why_not_static(model) is None
        and is_stock(model, RUN_ENCODER)
        and not hasattr(model, "hf_device_map")
    )


def _may_pad(text: torch.Tensor, evidence: Evidence) -> bool:
    """A proof says nothing of a size of one, for which Dynamo takes no symbol."""
    return Axis.SOURCE not in evidence.shown and (text.shape[1] > 1 or not evidence.needs_proof)


def _bucket(model: Any, length: int) -> int:
    return min(prompt_size(length, is_coarse=True), max(position_limit(model), length))


def _padded_mask(inputs: dict[str, Any], like: torch.Tensor, size: int) -> torch.Tensor:
    mask = inputs.get("attention_mask")
    mask = like.new_ones(like.shape[:2], dtype=torch.long) if mask is None else mask.long()
    return zero_padded(mask, 1, size)


def _run_padded(model: Any, programs: Programs, evidence: Evidence, inputs: dict[str, Any]) -> Any:
    tokens = inputs["input_ids"]
    length = tokens.shape[1]
    size = _bucket(model, length)
    inputs["attention_mask"] = _padded_mask(inputs, tokens, size)
    inputs["input_ids"] = edge_padded(tokens, 1, size)
    rows, padded = len(tokens), {Axis.SOURCE: size}
    if rows > 2 and Axis.ROWS not in evidence.shown:
        padded[Axis.ROWS] = fixed_rung(rows)
    inputs = with_rows(dict(sorted(inputs.items())), rows, padded.get(Axis.ROWS, rows))
    request = Request(call, (model.get_encoder(), (), inputs), inputs, padded)
    output = programs.run(request, evidence)
    output.last_hidden_state = output.last_hidden_state[:rows, :length].contiguous()
    if output.get("hidden_states"):
        output.hidden_states = tuple(
            x if x is None else x[:rows, :length] for x in output.hidden_states
        )
    if output.get("attentions"):
        output.attentions = tuple(x[:rows, ..., :length, :length] for x in output.attentions)
    return output


def padded_for_decoder(model: Any, inputs: dict[str, Any], evidence: Evidence) -> dict[str, Any]:
    output = inputs["encoder_outputs"]
    # Their shapes would otherwise select programs, and the decoder only passes them on.
    kept = {k: v for k, v in output.items() if k not in ("hidden_states", "attentions")}
    is_text = model.main_input_name == "input_ids" and list(kept) == ["last_hidden_state"]
    if not (is_text and _may_pad(output[0], evidence)):
        return {"encoder_outputs": type(output)(**kept)}
    states = output.last_hidden_state
    size = _bucket(model, states.shape[1])
    return {
        "encoder_outputs": type(output)(last_hidden_state=zero_padded(states, 1, size)),
        "attention_mask": _padded_mask(inputs, states, size),
    }
