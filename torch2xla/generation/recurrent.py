"""Pads the prompt of a state-space or hybrid model.

Padding after the prompt would go on changing the state, and a prompt cannot be fed in pieces
either: Mamba's scan starts from zero in each call of several tokens. So the padding goes in front,
where it does nothing as long as masked tokens leave an empty state empty.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from torch2xla.generation.layers import Layers, contents, has_keys, make_cache, map_layers
from torch2xla.generation.padding import DECODER_ONLY
from torch2xla.generation.steps import CACHE, fields_of

_NAMES = DECODER_ONLY
_INPUTS = {**_NAMES.token_dims, _NAMES.mask: 1}


def prompt_step(model: Any, inputs: dict[str, Any], blank: Layers, length: Tensor) -> Any:
    """As `forward_step`, for a first call whose first `length` tokens are real.

    The inputs are rotated to bring their padding to the front, and the results are rotated back.
    """
    size = inputs[_NAMES.mask].shape[1]
    slots, padding = torch.arange(size, device=length.device), size - length
    forth, back = (slots + length) % size, (slots + padding) % size
    inputs = {
        name: x.index_select(_INPUTS[name], forth) if name in _INPUTS and x is not None else x
        for name, x in inputs.items()
    }
    picks_logits = isinstance(inputs.get("logits_to_keep"), Tensor)
    if picks_logits:
        inputs["logits_to_keep"] = back[inputs["logits_to_keep"]]
    cache = make_cache(blank, None, 0, None, slots >= padding)
    output = model(**inputs, **{CACHE: cache})

    fields = fields_of(output)
    if not picks_logits:
        fields["logits"] = fields["logits"].index_select(1, back)
    if "hidden_states" in fields:
        states = fields["hidden_states"]
        fields["hidden_states"] = [x if x is None else x[..., back, :] for x in states]
    if "attentions" in fields:
        weights = fields["attentions"]
        fields["attentions"] = [x if x is None else x[..., back, :][..., back] for x in weights]
    return type(output), fields, map_layers(contents(cache), lambda x: x.index_select(2, back)), []


def why_padding_shows(
    step: Callable[..., Any], model: Any, inputs: dict[str, Any], blank: Layers
) -> str | None:
    """Tries a `prompt_step` on nothing but padding, in the shapes of `inputs`."""
    mask = torch.zeros_like(inputs[_NAMES.mask])
    trial = {**inputs, _NAMES.mask: mask}
    # Not the caller's tokens, since the padding token's embedding is often zero by itself.
    if (ids := inputs.get(_NAMES.ids)) is not None:
        counted = torch.arange(ids.numel(), device=ids.device).view_as(ids)
        trial[_NAMES.ids] = (counted % model.config.get_text_config().vocab_size).to(ids.dtype)
    else:
        trial[_NAMES.embeds] = torch.ones_like(inputs[_NAMES.embeds])
    _, _, layers, _ = step(model, trial, blank, mask.new_tensor(0))
    if any(x.any() for layer in layers for x in layer[2:] if x is not None):
        return "masked tokens change its state"
    if inputs.get(_NAMES.positions) is None and has_keys(layers):
        return "it takes no position_ids"
    return None


def zero_biases(model: Any) -> Hashable:
    """A bias that is zero, as at initialisation, may hide a leak until it has been trained."""
    return tuple(bool(p.any()) for name, p in model.named_parameters() if name.endswith("bias"))
