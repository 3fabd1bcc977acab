"""Private names of transformers. Only the code for `generate` imports this."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import GenerationMixin, cache_utils
from transformers.generation.utils import ALL_CACHE_NAMES

# "past_key_values" in earlier releases of transformers.
CACHE = ALL_CACHE_NAMES[0]

# The methods of GenerationMixin that a wrapper replaces.
SAMPLE, BEAM_SEARCH, ASSISTED_SEARCH = "_sample", "_beam_search", "_assisted_decoding"
RUN_ENCODER = "_prepare_text_encoder_decoder_kwargs_for_generation"
if not hasattr(GenerationMixin, RUN_ENCODER):  # as in transformers 5.17
    RUN_ENCODER = "_prepare_encoder_decoder_kwargs_for_generation"

# Earlier releases have no layers for recurrent state, or models that reach into them.
HAS_RECURRENT_LAYERS = all(
    hasattr(cache_utils.Cache, name) for name in ("get_conv_state", "increase_count")
)
RecurrentLayerMixin: Any = getattr(cache_utils, "LinearAttentionCacheLayerMixin", object)
_RECURRENT_LAYER_NAMES = (
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionAndStaticFullAttentionLayer",
    "LinearAttentionAndStaticSlidingWindowAttentionLayer",
)
RECURRENT_LAYERS = tuple(
    getattr(cache_utils, name, None) for name in _RECURRENT_LAYER_NAMES if HAS_RECURRENT_LAYERS
)
# Their names in a config's `layer_types`.
RECURRENT_LAYER_TYPES = {"conv", "linear_attention", "hybrid", "hybrid_sliding"}
# The layer of a block that keeps nothing, such as a hybrid's MLP.
EMPTY_LAYER = getattr(cache_utils, "DummyLayer", None)


def is_stock(model: Any, method: str) -> bool:
    """Whether the model has transformers' own version of a generation method."""
    return getattr(getattr(model, method), "__func__", None) is getattr(GenerationMixin, method)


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


def prefill(model: Any, prompt: Tensor, config: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
    """The model's output for the prompt, and its inputs for the next token."""
    output = model._prefill(prompt, config, inputs)
    return output, model._update_model_kwargs_for_generation(
        output, inputs, is_encoder_decoder=model.config.is_encoder_decoder
    )


def start_token(config: Any) -> Tensor:
    return config._decoder_start_token_tensor


def inferred_mask(model: Any, ids: Tensor, config: Any) -> Tensor:
    """The attention mask that `generate` makes for a caller who gives none."""
    return model._prepare_attention_mask_for_generation(ids, config, {})


def first_positions(model: Any, ids: Tensor, inputs: dict[str, Any]) -> Tensor:
    return model._prepare_position_ids_for_generation(ids, inputs)
