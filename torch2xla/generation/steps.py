"""The functions that Dynamo traces: one call of the model over a cache of fixed size."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch2xla._compat._transformers import CACHE
from torch2xla.generation.layers import Layers, contents, make_cache


class Names(NamedTuple):
    """What a model calls its decoder's inputs."""

    ids: str
    embeds: str
    mask: str
    positions: str


DECODER_ONLY = Names("input_ids", "inputs_embeds", "attention_mask", "position_ids")
ENCODER_DECODER = Names(*(f"decoder_{name}" for name in DECODER_ONLY))


def fields_of(output: Any) -> dict[str, Any]:
    return {k: v for k, v in output.items() if k != CACHE and not k.startswith("encoder_")}


def forward_step(
    model: Any, inputs: dict[str, Any], own: Layers, cross: Layers | None, slots: Tensor | None
) -> Any:
    """The output's class and fields, then whichever of `own` and `cross` this call had to make."""
    cache = make_cache(own, cross, 0 if slots is None else slots[0], slots)
    output = model(**inputs, **{CACHE: cache})
    own_cache = cache if cross is None else cache.self_attention_cache
    made_own = contents(own_cache) if slots is None else []
    made_cross = [] if cross is None or cross else contents(cache.cross_attention_cache)
    return type(output), fields_of(output), made_own, made_cross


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
    changing = {names.ids: state["token"], CACHE: make_cache(own, cross, past, past.view(1))}
    if (mask := inputs.get(names.mask)) is not None:
        changing[names.mask] = mask * (torch.arange(mask.shape[1], device=mask.device) <= past)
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
