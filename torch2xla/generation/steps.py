"""The functions that Dynamo traces: one call of the model over a cache of fixed size."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, EncoderDecoderCache

from torch2xla._compat._transformers import CACHE
from torch2xla.runtime.weights import residence

# Keys and values for each layer, or Nones for a layer that shares another's.
Layers = list[tuple[Any, Any]]


class Names(NamedTuple):
    """What a model calls its decoder's inputs."""

    ids: str
    embeds: str
    mask: str
    positions: str


DECODER_ONLY = Names("input_ids", "inputs_embeds", "attention_mask", "position_ids")
ENCODER_DECODER = Names(*(f"decoder_{name}" for name in DECODER_ONLY))


class FixedLayer(CacheLayerMixin):
    """Writes into `slots` of the buffers it is given. Given none, it keeps the first update.

    A token's slot is its index in the sequence, also under a sliding window: the mask applies it.
    """

    is_compileable = True
    is_sliding = False

    def __init__(self, keys: Any = None, values: Any = None, past: Any = 0, slots: Any = None):
        self.keys, self.values, self.is_initialized = keys, values, keys is not None
        self.past, self.slots, self.written = past, slots, 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.keys, self.values, self.is_initialized = key_states, value_states, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_initialized:
            if not torch.compiler.is_dynamo_compiling():
                residence.release([self.keys, self.values])
            self.keys.index_copy_(2, self.slots, key_states)
            self.values.index_copy_(2, self.slots, value_states)
        else:
            self.lazy_initialization(key_states, value_states)
        self.written = key_states.shape[2]
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.past + self.written if self.written else self.past

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return (self.keys.shape[2] if self.is_initialized else query_length), 0

    def get_max_length(self) -> int:
        return self.keys.shape[2] if self.is_initialized else -1


def _make_cache(own: Layers, cross: Layers | None, past: Any, slots: Any) -> Any:
    cache = Cache(layer_class_to_replicate=FixedLayer)
    cache.layers = [FixedLayer(keys, values, past, slots) for keys, values in own]
    if cross is None:
        return cache
    cross_cache = Cache(layer_class_to_replicate=FixedLayer)
    cross_cache.layers = [FixedLayer(k, v, 0 if k is None else k.shape[2]) for k, v in cross]
    return EncoderDecoderCache(cache, cross_cache)


def _contents(cache: Any) -> Layers:
    return [(layer.keys, layer.values) for layer in cache.layers]


def forward_step(
    model: Any, inputs: dict[str, Any], own: Layers, cross: Layers | None, slots: Tensor | None
) -> Any:
    """The output's class and fields, then whichever of `own` and `cross` this call had to make."""
    cache = _make_cache(own, cross, 0 if slots is None else slots[0], slots)
    output = model(**inputs, **{CACHE: cache})
    fields = {k: v for k, v in output.items() if k != CACHE and not k.startswith("encoder_")}
    made_own = [] if own else _contents(cache if cross is None else cache.self_attention_cache)
    made_cross = [] if cross is None or cross else _contents(cache.cross_attention_cache)
    return type(output), fields, made_own, made_cross


def decode_step(
    model: Any,
    inputs: dict[str, Any],
    own: Layers,
    cross: Layers | None,
    state: dict[str, Tensor],
    plan: dict[str, Any],
) -> tuple[Tensor, ...]:
    """Feeds one token and picks the next. All that changes is in `own` and `state`, in place.

    Calling it again decodes one token more, and XLA may do so itself while the last result holds.
    """
    names = DECODER_ONLY if cross is None else ENCODER_DECODER
    count = state["count"]
    past = plan["past"] + count
    mask = inputs[names.mask]
    changing = {
        names.ids: state["token"],
        names.mask: mask * (torch.arange(mask.shape[1], device=mask.device) <= past),
        CACHE: _make_cache(own, cross, past, past.view(1)),
    }
    if inputs.get(names.positions) is not None:
        changing[names.positions] = inputs[names.positions] + count
    scores = model(**{**inputs, **changing}).logits[:, -1].float()

    for process, arguments in plan["processors"]:
        scores = process(scores, count, state["chosen"], *arguments)
    if plan["noise"] is not None:
        scores = scores.softmax(-1)
        torch._assert_async(~scores.isnan().any(), "probability tensor contains `inf` or `nan`")
        scores = scores / plan["noise"].index_select(0, count.view(1))[0]
    token = torch.where(state["unfinished"], scores.argmax(-1), plan["pad"])[:, None]

    chosen = state["chosen"].index_copy(1, count.view(1), token)
    unfinished = state["unfinished"] & (token != plan["stops"]).all(1)
    done = count + 1
    state["token"].copy_(token)
    state["chosen"].copy_(chosen)
    state["unfinished"].copy_(unfinished)
    state["count"].copy_(done)
    return chosen, unfinished, done, unfinished.any() & (done < plan["steps"])
