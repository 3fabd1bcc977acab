"""transformers' key-value caches as tuples of arrays, and back.

A layer that grows is `(keys, values)`, and one of fixed size `(keys, values, length)`. A cache is a
tuple of layers, or for an encoder-decoder model a pair of those: self-attention's, then cross's.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from jax import tree_util
from torch import Tensor, nn

from torch2xla.errors import Error, UnsupportedError, explain, user_line

_KEYWORDS = ("cache", "past_key_values")
_COUNTED = "_torch2xla_returns_length"


@dataclass(frozen=True)
class Form:
    """What a cache's arrays do not tell."""

    # Each layer's sliding window, or None. Empty if the model is to add the layers.
    windows: tuple[int | None, ...]
    # For a static cache, whose buffers the first call may have to make.
    capacity: int | None


@tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Stands for a cache among a call's arguments."""

    contents: Any
    form: Form = field(metadata={"static": True})


def is_cache(value: Any) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("transformers.cache_utils", "Cache")
        for kind in type(value).__mro__
    )


def returned(cache: Any) -> Any:
    """The arrays of any cache that a model returns."""
    if hasattr(cache, "self_attention_cache"):
        return returned(cache.self_attention_cache), returned(cache.cross_attention_cache)
    return tuple(map(_returned_layer, cache.layers))


def _returned_layer(layer: Any) -> Any:
    if hasattr(layer, _COUNTED):
        return layer.keys, layer.values, layer.cumulative_length
    if hasattr(layer, "keys"):
        return layer.keys, layer.values
    return {name: state for name, state in vars(layer).items() if isinstance(state, Tensor)}


def packed(model: nn.Module, call: Any, forms: Mapping[Any, Form]) -> Any:
    """`(args, kwargs)` with each cache as a Packed. Tuples are one at the paths in `forms`."""
    inner = model.get_base_model() if hasattr(model, "active_peft_config") else model  # type: ignore[operator]
    # transformers' own models take nothing else under these keywords.
    names = _KEYWORDS if type(inner).__module__.startswith("transformers.models.") else ()
    keywords = [(tree_util.SequenceKey(1), tree_util.DictKey(name)) for name in names]

    def holds_arrays(path: Any, value: Any) -> bool:
        return isinstance(value, (tuple, list)) and (path in forms or path in keywords)

    def pack(path: Any, value: Any) -> Any:
        if is_cache(value):
            return _taken_apart(value)
        if holds_arrays(path, value):
            return Packed(value, forms.get(path) or _default_form(inner.config))
        return value

    return tree_util.tree_map_with_path(
        pack,
        call,
        is_leaf=lambda p, v: _is_packed(v) or holds_arrays(p, v),
        is_leaf_takes_path=True,
    )


def forms_in(call: Any) -> dict[Any, Form]:
    leaves = tree_util.tree_leaves_with_path(call, is_leaf=_is_packed)
    return {path: leaf.form for path, leaf in leaves if _is_packed(leaf)}


def as_tuples(call: Any) -> Any:
    return _map_packed(lambda cache: cache.contents, call)


def as_caches(call: Any) -> Any:
    return _map_packed(_built, call)


def _is_packed(value: Any) -> bool:
    return isinstance(value, Packed)


def _map_packed(change: Any, call: Any) -> Any:
    return tree_util.tree_map(lambda v: change(v) if _is_packed(v) else v, call, is_leaf=_is_packed)


def _default_form(config: Any) -> Form:
    from transformers import DynamicCache

    return _taken_apart(DynamicCache(config=config)).form


def _taken_apart(cache: Any) -> Packed:
    from transformers import cache_utils as hf

    from torch2xla.generation.cache import read
    from torch2xla.generation.padding import zero_padded

    if type(cache) is hf.EncoderDecoderCache:
        own, cross = map(_taken_apart, (cache.self_attention_cache, cache.cross_attention_cache))
        # Cross-attention's states are written once, so even a static cache's need no length.
        return Packed((own.contents, tuple(layer[:2] for layer in cross.contents)), own.form)
    if type(cache) not in (hf.DynamicCache, hf.StaticCache) or cache.offloading:
        _refuse(f"{'An offloaded' if cache.offloading else 'A'} {type(cache).__name__}")
    is_static = type(cache) is hf.StaticCache
    growing = hf.DynamicLayer, hf.DynamicSlidingWindowLayer
    for layer in cache.layers:
        if type(layer) not in (
            (hf.StaticLayer, hf.StaticSlidingWindowLayer) if is_static else growing
        ):
            _refuse(f"A cache with a {type(layer).__name__}")
    if not is_static:
        windows = tuple(getattr(layer, "sliding_window", None) for layer in cache.layers)
        held = ((x.keys, x.values) if x.get_seq_length() else (None, None) for x in cache.layers)
        return Packed(tuple(held), Form(windows, None))

    # A sliding layer's buffer would move by Python's count. So each layer gets a slot for every
    # token, and the mask applies the window.
    if all(layer.is_sliding and not layer.is_croppable for layer in cache.layers):
        cause = "This StaticCache is longer than the sliding window that all of its layers have."
        remedy = "Make it no longer than the window, or start from DynamicCache()."
        raise UnsupportedError(explain(cause, user_line(), remedy))
    capacity = max(layer.max_cache_len for layer in cache.layers)
    length = torch.tensor(int(cache.get_seq_length()))
    filled = tuple((*(zero_padded(x, 2, capacity) for x in pair), length) for pair in read(cache))
    count = len(cache.layers)
    return Packed(filled or ((None, None, 0),) * count, Form((None,) * count, capacity))


def _refuse(what: str) -> NoReturn:
    cause = f"{what} cannot be an argument of a JAX function."
    remedy = "Only a DynamicCache or a StaticCache of plain keys and values can."
    raise UnsupportedError(explain(cause, user_line(), remedy))


def _built(cache: Packed) -> Any:
    from transformers import EncoderDecoderCache

    contents = cache.contents
    if len(contents) == 2 and all(_is_tuple(p) and all(map(_is_tuple, p)) for p in contents):
        own, cross = contents
        return EncoderDecoderCache(_part(own, cache.form), _part(cross, Form((), None)))
    return _part(contents, cache.form)


def _is_tuple(value: Any) -> bool:
    return isinstance(value, (tuple, list))


def _part(layers: Any, form: Form) -> Any:
    from transformers import DynamicCache

    _check(layers, form)
    cache = DynamicCache()
    if layers:
        windows = form.windows or (None,) * len(layers)
        # With too few layers, the model has to fail, and not to add empty ones.
        cache.layer_class_to_replicate = None
        cache.layers = [
            _static(form.capacity, *layer) if len(layer) == 3 else _growing(window, *layer)
            for layer, window in zip(layers, windows, strict=True)
        ]
        _restore_counts(cache.layers)
    return cache


def _check(layers: Any, form: Form) -> None:
    def is_layer(layer: Any) -> bool:
        if not _is_tuple(layer) or len(layer) not in (2, 3) or len(layer) != len(layers[0]):
            return False
        keys, values, *length = layer
        if keys is None and values is None:
            return not length or form.capacity is not None
        are_states = all(isinstance(x, Tensor) and x.ndim == 4 for x in (keys, values))
        return are_states and all(isinstance(n, int) or getattr(n, "ndim", 1) == 0 for n in length)

    remedy = "Pass the cache that an earlier call returned."
    if not all(map(is_layer, layers)):
        cause = "A cache must have (keys, values), or (keys, values, length), for each layer."
        raise Error(explain(cause, user_line(), remedy))
    if layers and form.windows and len(layers) != len(form.windows):
        cause = f"The cache has {len(layers)} layers, and the model's has {len(form.windows)}."
        raise Error(explain(cause, user_line(), remedy))


def _static(capacity: int | None, keys: Any, values: Any, length: Any) -> Any:
    from transformers import StaticLayer

    layer = StaticLayer(capacity if keys is None else keys.shape[2])
    if keys is not None:
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    layer.cumulative_length = torch.as_tensor(length).long()
    setattr(layer, _COUNTED, True)
    return layer


def _growing(window: int | None, keys: Any, values: Any) -> Any:
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    layer = DynamicLayer() if window is None else DynamicSlidingWindowLayer(window)
    if keys is not None:
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    return layer


def _restore_counts(layers: list[Any]) -> None:
    """A sliding layer forgets old tokens, and has to know how many there were."""
    filled = [layer for layer in layers if layer.is_initialized]
    whole = next((layer.keys.shape[2] for layer in filled if not layer.is_sliding), None)
    for layer in filter(lambda layer: layer.is_sliding, filled):
        held = layer.keys.shape[2]
        if whole is None and held >= layer.sliding_window - 1:
            cause = (
                "The cache's sliding window is full, so it no longer tells how long the text is."
            )
            remedy = "Start from DynamicCache(), with no config, which keeps every token."
            raise UnsupportedError(explain(cause, user_line(), remedy))
        layer.cumulative_length = held if whole is None else whole
