"""Private names of transformers. Only the code for `generate` imports this."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationMixin, cache_utils
from transformers.generation.utils import ALL_CACHE_NAMES

# Its functions may have torch's decorators.
_FOLDERS = tuple(os.path.dirname(str(p.__file__)) + os.sep for p in (transformers, torch))

# "past_key_values" in transformers 5.17.
CACHE = ALL_CACHE_NAMES[0]

# The methods of GenerationMixin that a wrapper replaces.
SAMPLE, BEAM_SEARCH, ASSISTED_SEARCH = "_sample", "_beam_search", "_assisted_decoding"
RUN_ENCODER = "_prepare_text_encoder_decoder_kwargs_for_generation"
if not hasattr(GenerationMixin, RUN_ENCODER):  # as in transformers 5.17
    RUN_ENCODER = "_prepare_encoder_decoder_kwargs_for_generation"

# In transformers 5.17, models reach into their recurrent layers, so no others can stand in.
HAS_RECURRENT_LAYERS = all(
    hasattr(cache_utils.Cache, name) for name in ("get_conv_state", "increase_count")
)
RECURRENT_LAYERS = (
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.LinearAttentionAndStaticFullAttentionLayer,
    cache_utils.LinearAttentionAndStaticSlidingWindowAttentionLayer,
) * HAS_RECURRENT_LAYERS
# Their names in a config's `layer_types`.
RECURRENT_LAYER_TYPES = (
    {"conv", "linear_attention", "hybrid", "hybrid_sliding"} if HAS_RECURRENT_LAYERS else set()
)
# The layer of a block that keeps nothing, such as a hybrid's MLP.
EMPTY_LAYER = getattr(cache_utils, "DummyLayer", None)


def is_own_code(function: Any) -> bool:
    """Whether transformers wrote it. `functools.wraps` copies a function's names, not its code."""
    code, inner = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    is_own = code is not None and code.co_filename.startswith(_FOLDERS)
    return is_own and (inner is None or is_own_code(inner))


def is_scratch(value: Any) -> bool:
    """Whether it is a variable that a forward sets for its own layers, and resets afterwards."""
    package = type(value).__module__.partition(".")[0]
    return (
        package in ("transformers", "kernels") and type(value).__name__ == "CompileableContextVar"
    )


def window_of(layer: Any) -> int | None:
    """How many tokens a layer of a cache remembers, if it forgets any."""
    if not getattr(layer, "is_sliding", False):
        return None
    return getattr(layer, "sliding_window", None) or layer.max_cache_len


def masked_windows(model: Any) -> list[int | None]:
    """For each layer of the cache, the window that the model's code has a mask for, or None."""
    config = model.config.get_text_config(decoder=True)
    sources = {sys.modules.get(kind.__module__) for kind in set(map(type, model.modules()))}
    layers = cache_utils.DynamicCache(config=model.config).layers
    kinds = cache_utils.get_layer_types_and_kwargs(config)[0]

    def window(layer: Any, kind: str) -> int | None:
        mask = "chunked" if kind == "chunked_attention" else "sliding_window"
        names = (f"create_{mask}_causal_mask", "create_masks_for_generate")
        is_masked = any(name in vars(source) for source in sources if source for name in names)
        return window_of(layer) if is_masked else None

    return list(map(window, layers, kinds))


def is_stock(model: Any, method: str) -> bool:
    """Whether the model has transformers' own version of a generation method."""
    function = getattr(getattr(model, method), "__func__", None)
    return function is getattr(GenerationMixin, method) and is_own_code(function)


def has_stock_steps(model: Any) -> bool:
    """Whether the inputs go from one token to the next in the usual way."""
    return is_stock(model, "_update_model_kwargs_for_generation")


def reorders_its_own_cache(model: Any) -> bool:
    return hasattr(model, "_reorder_cache")


def declares_static_cache(model: Any) -> bool:
    return getattr(model, "_can_compile_fullgraph", False)


def attention_kind(config: Any) -> str:
    return config._attn_implementation


def is_the_callers(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def read_states(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    """A recurrent layer's last inputs to its convolution, and its state."""
    if not layer.has_previous_state[0]:
        return None, None
    return layer.conv_states[0], layer.recurrent_states[0]


def write_states(layer: Any, inputs: Tensor | None, state: Tensor | None, length: int) -> None:
    """Copies them into a recurrent layer, which has then seen `length` tokens."""
    if inputs is not None:
        layer.update_conv_state(inputs)
        layer.cumulative_length_linear.fill_(length)
    if state is not None:
        layer.update_recurrent_state(state)


def pad_token(config: Any) -> int:
    return 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)


def prefill(model: Any, prompt: Tensor, config: Any, inputs: dict[str, Any]) -> Any:
    return model._prefill(prompt, config, inputs)


def after_step(model: Any, output: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The model's keywords for the next token."""
    has_encoder = model.config.is_encoder_decoder
    return model._update_model_kwargs_for_generation(output, inputs, has_encoder)


def start_token(config: Any) -> Tensor:
    return config._decoder_start_token_tensor


def inferred_mask(model: Any, ids: Tensor, config: Any) -> Tensor:
    """The attention mask that `generate` makes for a caller who gives none."""
    return model._prepare_attention_mask_for_generation(ids, config, {})


def first_positions(model: Any, ids: Tensor, inputs: dict[str, Any]) -> Tensor:
    return model._prepare_position_ids_for_generation(ids, inputs)
