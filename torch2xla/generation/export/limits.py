"""What an exported `generate` cannot do, as errors that name the cause."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationMixin, WhisperForConditionalGeneration
from transformers.generation import EosTokenCriteria, GenerationMode, MaxLengthCriteria

from torch2xla._compat import _transformers
from torch2xla._compat._transformers import is_stock
from torch2xla.errors import Error, UnsupportedError, explain, user_line
from torch2xla.generation.cache import unmasked_window, why_not_fixed
from torch2xla.generation.evidence import Axis, has_patches, has_users_hooks
from torch2xla.generation.layers import Layers
from torch2xla.generation.padding import edge_padded
from torch2xla.generation.processors import can_translate
from torch2xla.generation.recurrent import prompt_step, why_padding_shows
from torch2xla.generation.rehearsals import at_full_length
from torch2xla.generation.steps import Rules
from torch2xla.generation.support import has_plain_inputs, has_tensors, why_not_static
from torch2xla.generation.wrapper import programs_of
from torch2xla.runtime.verification.comparison import same_random_state

_USE_WRAP = "torch2xla.wrap(model).generate can run it."

_REFUSED = {
    "it searches in a way other than greedily or by sampling": """
        num_beams num_beam_groups penalty_alpha dola_layers constraints force_words_ids
        assistant_model prompt_lookup_num_tokens assistant_early_exit guidance_scale custom_generate
    """,
    "it needs Python between two tokens": """
        logits_processor stopping_criteria prefix_allowed_tokens_fn streamer synced_gpus max_time
        stop_strings token_healing monitor_progress
    """,
    "the exported loop has no form of it": """
        sequence_bias bad_words_ids no_repeat_ngram_size encoder_no_repeat_ngram_size
        encoder_repetition_penalty exponential_decay_length_penalty remove_invalid_values top_h
        typical_p epsilon_cutoff eta_cutoff watermarking_config return_timestamps
        no_speech_threshold logprob_threshold compression_ratio_threshold
    """,
    "the exported function returns tokens alone": """
        return_dict_in_generate output_scores output_logits output_attentions output_hidden_states
        return_segments return_token_timestamps
    """,
    "the exported function makes its own": "cache past_key_values encoder_outputs",
}
_OFF_AT_ONE = "num_beams num_beam_groups guidance_scale encoder_repetition_penalty typical_p"
_OFF_AT_NONE = "max_time no_speech_threshold logprob_threshold compression_ratio_threshold"


def setting(model: Any, settings: Mapping[str, Any], name: str) -> Any:
    """Its value for this call, unless that is transformers' default."""
    if name in settings:
        return settings[name]
    configs = settings.get("generation_config"), model.generation_config
    return next((v for c in configs if (v := getattr(c, name, None)) is not None), None)


def is_whisper(model: Any) -> bool:
    return type(model).generate is WhisperForConditionalGeneration.generate


def without_adapter(model: Any) -> Any:
    """The transformers model inside a PEFT one. LoRA is all in its layers."""
    if isinstance(model, GenerationMixin) or not hasattr(model, "active_peft_config"):
        return model
    config = model.active_peft_config
    if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
        cause = f"export_generate cannot take this {type(config).__name__}, but only plain LoRA."
        raise UnsupportedError(explain(cause, user_line(), "Call model.merge_and_unload() first."))
    return model.get_base_model()


def check_model(model: Any) -> None:
    if not isinstance(model, GenerationMixin):
        cause = f"A {type(model).__name__} is not a transformers model that can generate."
        raise Error(explain(cause, user_line(), "Use torch2xla.export for its forward."))
    own = [] if is_whisper(model) else ["generate"]
    if has_users_hooks(model):
        _refuse_model(model, "its forward hooks would see padding")
    if reason := why_not_static(model):
        _refuse_model(model, f"it cannot use a static cache: {reason}")
    if not all(is_stock(model, name) for name in (*own, _transformers.SAMPLE)) or not (
        _transformers.has_stock_steps(model) and has_plain_inputs(model)
    ):
        _refuse_model(model, "it has code of its own for generating")
    if getattr(model.config, "add_cross_attention", False):
        _refuse_model(model, "it is a decoder with cross-attention")


def check_settings(model: Any, settings: Mapping[str, Any]) -> None:
    for reason, names in _REFUSED.items():
        for name in names.split():
            if _is_on(name, setting(model, settings, name)):
                _refuse_setting(name, reason, name in settings)
    if isinstance(settings.get("temperature"), (tuple, list)):
        _refuse_setting("temperature", "several of them mean decoding again")
    if setting(model, settings, "cache_implementation") not in (None, "dynamic", "static"):
        name = "cache_implementation"
        _refuse_setting(name, "the exported function makes its own cache", name in settings)
    for name, value in settings.items():
        if has_tensors(value) and name != "prompt_ids" and not name.endswith("_token_id"):
            cause = f"The setting {name} is a tensor, and would be the same in every call."
            raise Error(explain(cause, user_line(), "Pass it in inputs, or as a list."))


def check_inputs(model: Any, inputs: Any) -> None:
    if not isinstance(inputs, Mapping):
        cause = f"inputs must be a dict of example tensors, and is a {type(inputs).__name__}."
        raise Error(explain(cause, user_line(), "Pass what the tokenizer returns."))
    if model.config.is_encoder_decoder:
        known = [model.main_input_name, "attention_mask", "decoder_input_ids"]
    else:
        known = ["input_ids", "attention_mask", "position_ids", "token_type_ids"]
    remedy = f"This model's inputs are {known[0]}, and any of {', '.join(known[1:])}."
    for name, value in inputs.items():
        if name not in known:
            cause = f"export_generate cannot take the input {name}."
            raise UnsupportedError(explain(cause, user_line(), remedy))
        if not isinstance(value, Tensor) or value.ndim < 2 or not value.numel():
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            cause = f"inputs[{name!r}] must be a tensor with a row for each sequence, not {found}."
            raise Error(explain(cause, user_line(), "Tokenize with return_tensors='pt'."))
    if known[0] not in inputs:
        raise Error(explain(f"inputs lacks {known[0]}.", user_line(), remedy))
    main = inputs[known[0]].shape
    for name, value in inputs.items():
        has_each_token = known[0] == "input_ids" and name != "decoder_input_ids"
        if value.shape != main if has_each_token else len(value) != main[0]:
            cause = f"{name} has the shape {list(value.shape)}, and {known[0]} has {list(main)}."
            raise Error(explain(cause, user_line(), "Pass the tensors of one batch."))


def check_search(model: Any, prompt: Tensor, rules: Rules, cache: Any) -> None:
    """What transformers made of the settings, in case one of them is unknown here."""
    if (mode := rules.config.get_generation_mode()) not in (
        GenerationMode.GREEDY_SEARCH,
        GenerationMode.SAMPLE,
    ):
        _refuse_setting(mode.value, "it is neither greedy search nor sampling")
    strange = [p for p in rules.processors if not can_translate(p, prompt.shape[1])]
    strange += [c for c in rules.criteria if type(c) not in (MaxLengthCriteria, EosTokenCriteria)]
    if strange:
        _refuse_setting(type(strange[0]).__name__, "the exported loop has no form of it")
    if cache is None:
        _refuse_model(model, "it keeps more than keys and values between tokens")
    if reason := why_not_fixed(cache):
        _refuse_model(model, reason)
    if rules.max_length - 1 > (unmasked_window(model, cache) or rules.max_length):
        _refuse_model(model, "its cache has a sliding window that its mask lacks")


def check_foreign_code(wrapper: Any, inputs: Mapping[str, Tensor], is_recurrent: bool) -> None:
    """Code that is not transformers' own has to pass the proof that `wrap` asks of it."""
    model = wrapper._orig_mod
    evidence = programs_of(wrapper).evidence(model)
    if not (evidence.needs_proof or has_patches(model)):
        return
    batch = {name: edge_padded(x, 0, 3) for name, x in inputs.items()}
    with same_random_state(), at_full_length(), warnings.catch_warnings(action="ignore"):
        wrapper.generate(**batch, max_new_tokens=2, do_sample=False, num_beams=1, use_cache=True)
    if evidence.needs_proof and is_recurrent:
        _refuse_model(model, "it is recurrent, and has layers that might see its padding")
    if evidence.has_effects:
        _refuse_model(model, "its forward needs Python for each token")
    for axis, reason in evidence.shown.items():
        if axis is not Axis.ROWS or len(next(iter(inputs.values()))) > 1:
            _refuse_model(model, f"{axis.value} cannot be padded: {reason}")


@torch.no_grad()
def check_padding(model: Any, blank: Layers, prompt: Tensor, names: tuple[str, ...]) -> None:
    """Of a recurrent model, whose inputs besides the tokens have these `names`."""
    inputs = dict.fromkeys(("input_ids", "attention_mask", *names), prompt.new_zeros(1, 8))
    if reason := why_padding_shows(prompt_step, model, {**inputs, "use_cache": True}, blank):
        _refuse_model(model, f"its prompts cannot be padded: {reason}")


def _is_on(name: str, value: Any) -> bool:
    if value is None or name in _OFF_AT_NONE.split():
        return value is not None
    return value != 1 if name in _OFF_AT_ONE.split() else value not in (0, [])


def _refuse_model(model: Any, reason: str) -> NoReturn:
    cause = f"{type(model).__name__}'s generate cannot be exported, since {reason}."
    raise UnsupportedError(explain(cause, user_line(), _USE_WRAP))


def _refuse_setting(name: str, reason: str, is_given: bool = True) -> NoReturn:
    cause = f"{name} cannot be exported, since {reason}."
    off = 1 if name in _OFF_AT_ONE.split() else None
    remedy = "Leave it out." if is_given else f"The generation config sets it: pass {name}={off}."
    raise UnsupportedError(explain(cause, user_line(), f"{remedy} {_USE_WRAP}"))
