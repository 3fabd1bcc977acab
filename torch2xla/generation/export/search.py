"""Has `generate` read the settings, and stops it where its search would begin."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch2xla.errors import Error, UnsupportedError, explain, summary, user_line
from torch2xla.generation.cache import has_recurrent_state, read
from torch2xla.generation.export import limits
from torch2xla.generation.layers import Layers
from torch2xla.generation.steps import CACHE, Rules
from torch2xla.generation.support import has_tensors

# The exported function computes these for each call.
_RECOMPUTED = ("attention_mask", "position_ids", "token_type_ids", "encoder_outputs")


@dataclass(frozen=True)
class Search:
    """The search that `generate` would run for the example."""

    rules: Rules
    # What the decoder starts from, with a row for each sequence that is returned.
    prompt: Tensor
    # The model's keywords that are the same in each call, and the names of the others.
    constants: dict[str, Any]
    computed: tuple[str, ...]
    # Whether a shorter prompt gets no more new tokens than the example does.
    counts_new_tokens: bool
    # The place in the prompt for the language, if Whisper has to tell it from the sound.
    language_slot: int | None
    is_whisper: bool
    # A recurrent model's layers before its first token. Empty for any other model.
    blank: Layers


class _Reached(Exception):
    """Carries the search's arguments out of `generate`."""


def _stop(model: Any, input_ids: Tensor, **arguments: Any) -> None:
    raise _Reached(input_ids, arguments)


def find_search(outer: Any, inputs: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Search:
    model = limits.without_adapter(outer)
    limits.check_model(model)
    limits.check_inputs(model, inputs)
    limits.check_settings(outer, settings)
    prompt, keywords, has_run = _until_search(outer, model, inputs, settings)
    rules, cache = Rules.of(keywords), keywords.pop(CACHE, None)
    config = keywords.pop("generation_config")
    del keywords["logits_processor"], keywords["stopping_criteria"]
    limits.check_search(model, prompt, rules, cache)

    computed = tuple(name for name in _RECOMPUTED if keywords.pop(name, None) is not None)
    for name, value in keywords.items():
        if has_tensors(value):
            cause = f"generate gives this model {name}, which the exported function cannot compute."
            raise UnsupportedError(explain(cause, user_line(), "Use torch2xla.wrap(model)."))
    blank = read(cache) if has_recurrent_state(cache) else []
    if blank:
        limits.check_padding(model, blank, prompt, computed)
    has_total = limits.setting(outer, settings, "max_length") is not None
    counts_new_tokens = config.max_new_tokens is not None or not has_total
    is_clipped = config.max_length == getattr(model.config, "max_position_embeddings", None)
    if config.max_new_tokens is None and not has_total and is_clipped:
        cause = "The default length limit reaches the end of this model's positions."
        raise Error(explain(cause, user_line(), "Pass max_new_tokens or max_length."))
    slot, is_whisper = None, limits.is_whisper(model)
    if is_whisper and has_run and "decoder_input_ids" not in inputs:
        slot = 1 + (0 if settings.get("prompt_ids") is None else len(settings["prompt_ids"]))
    return Search(
        rules, prompt.clone(), keywords, computed, counts_new_tokens, slot, is_whisper, blank
    )


def _until_search(
    outer: Any, model: Any, inputs: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> tuple[Tensor, dict[str, Any], bool]:
    """The search's arguments, and whether the whole model ran before it, to detect a language."""
    inputs = dict(inputs)
    if not model.config.is_encoder_decoder and inputs["input_ids"].shape[1] > 1:
        # Some releases of transformers take other paths for a batch with no padding.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][:, 0] = 0
    calls: list[None] = []
    try:
        with model.register_forward_pre_hook(lambda *_: calls.append(None)):
            outer.generate(**inputs, **{**settings, "use_cache": True}, custom_generate=_stop)
    except _Reached as reached:
        return reached.args[0], reached.args[1], bool(calls)
    except Exception as error:
        cause = f"generate refuses these inputs and settings: {summary(error)}"
        raise Error(explain(cause, user_line(), "Check them with model.generate.")) from error
    cause = f"{type(model).__name__}.generate returned without a search."
    raise UnsupportedError(explain(cause, user_line(), "Use torch2xla.wrap(model)."))
