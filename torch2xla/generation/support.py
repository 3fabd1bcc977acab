"""What a model allows of padding and of a static cache."""

from __future__ import annotations

import sys
from typing import Any

import torch

from torch2xla._compat import _transformers
from torch2xla._compat._torch import pytree

_PLAIN_INPUT_PREPARERS = (
    "GenerationMixin",
    # It adds only position ids, which count up as the loop's do.
    "WhisperForConditionalGeneration",
    # These drop the mask after the prompt.
    *("MambaForCausalLM", "Mamba2ForCausalLM", "FalconMambaForCausalLM"),
    # These take logits_to_keep from their config.
    *("BambaForCausalLM", "FalconH1ForCausalLM", "NemotronHForCausalLM"),
    *("ZambaForCausalLM", "Zamba2ForCausalLM"),
)


def why_not_static(model: Any) -> str | None:
    """Why the model cannot run over a padded cache, or None."""
    name, config = type(model).__name__, model.config.get_text_config(decoder=True)
    if not (_transformers.declares_static_cache(model) or _is_all_recurrent(config)):
        return f"{name} does not declare support for one"
    if (attention := _transformers.attention_kind(config)) not in ("sdpa", "eager"):
        return f"it uses {attention} attention"
    if not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if model.training and getattr(model, "is_gradient_checkpointing", False):
        return "it is in training mode with gradient checkpointing"
    return None


def _is_all_recurrent(config: Any) -> bool:
    """Such models, among them Mamba, have a fixed state without declaring it."""
    kinds = set(getattr(config, "layer_types", None) or ())
    return bool(kinds) and kinds <= _transformers.RECURRENT_LAYER_TYPES


def has_plain_inputs(model: Any) -> bool:
    """Whether the model's inputs for one token are the usual function of those for the last."""
    preparer = model.prepare_inputs_for_generation
    owner = getattr(preparer, "__qualname__", "").removesuffix(".prepare_inputs_for_generation")
    return owner in _PLAIN_INPUT_PREPARERS and _transformers.is_own_code(preparer)


def position_limit(model: Any) -> int:
    configs = (model.config, model.config.get_text_config(decoder=True))
    names = ("max_position_embeddings", "max_target_positions")
    limits = [getattr(config, name, None) for config in configs for name in names]
    return min((n for n in limits if isinstance(n, int) and n > 0), default=sys.maxsize)


def has_tensors(values: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(values))
