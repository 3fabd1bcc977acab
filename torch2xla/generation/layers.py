"""The cache layers that the model sees while it is traced, over buffers of fixed size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    EncoderDecoderCache,
    LinearAttentionCacheLayerMixin,
)

from torch2xla.runtime import weights

# For each layer its keys and values, and for a recurrent one also its convolution's last inputs
# and its state. What a layer does not have, or not yet, is None.
Layers = list[tuple[Any, ...]]


def is_recurrent(layers: Layers) -> bool:
    return any(len(layer) > 2 for layer in layers)


def has_keys(layers: Layers) -> bool:
    return any(layer[0] is not None for layer in layers)


def map_layers(layers: Layers, change: Any) -> Layers:
    """Changes the keys and values, which have an entry for each token."""
    return [(k, v, *rest) if k is None else (change(k), change(v), *rest) for k, v, *rest in layers]


def map_states(layers: Layers, change: Any) -> Layers:
    """Changes the recurrent states, which have not."""
    return [(k, v, *(x if x is None else change(x) for x in rest)) for k, v, *rest in layers]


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
            _release_unless_traced(self.keys, self.values)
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

    def contents(self) -> tuple[Any, ...]:
        return self.keys, self.values


class RecurrentLayer(FixedLayer, LinearAttentionCacheLayerMixin):
    """Also updates a convolution's inputs and a state in place. It may never get any keys."""

    record_past = False

    def __init__(self, held: tuple[Any, ...], past: Any, slots: Any, is_real: Any) -> None:
        FixedLayer.__init__(self, held[0], held[1], past, slots)
        self.conv_states, self.recurrent_states = {0: held[2]}, {0: held[3]}
        self.has_previous_state = {0: held[2] is not None}
        self.is_real = is_real
        _release_unless_traced(*held[2:])  # which models read without a call of this layer

    def update_conv_state(
        self, inputs: Tensor, state_idx: int = 0, conv_kernel_size: Any = None, **kwargs: Any
    ) -> Tensor:
        """The inputs, after those that the convolution has to see before them."""
        if (kept := self.conv_states[state_idx]) is not None:
            _release_unless_traced(kept)
            inputs = torch.cat([kept, inputs], -1)
            kept.copy_(inputs[..., -kept.shape[-1] :])
            return inputs
        if self.is_real is not None:
            # Models mask before their projection, whose bias the convolution would then see.
            inputs = torch.where(self.is_real, inputs, 0)
        width = conv_kernel_size or inputs.shape[-1]
        if inputs.shape[-1] < width:
            inputs = torch.nn.functional.pad(inputs, (width - inputs.shape[-1], 0))
        self.conv_states[state_idx] = dense_copy(inputs[..., -width:])
        self.has_previous_state[state_idx] = True
        return inputs

    def update_recurrent_state(self, state: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        if (kept := self.recurrent_states[state_idx]) is None:
            self.recurrent_states[state_idx] = dense_copy(state)
        else:
            _release_unless_traced(kept)
            kept.copy_(state)
        return self.recurrent_states[state_idx]

    def increase_count(self, state_idx: int) -> None:
        """Comes before a model's own write to the inputs. The FixedCache counts the tokens."""
        _release_unless_traced(self.conv_states[state_idx])

    def contents(self) -> tuple[Any, ...]:
        return self.keys, self.values, self.conv_states[0], self.recurrent_states[0]


class _HybridCache(Cache):
    """Masks are sized by some layer of transformers' choice, and only some have keys."""

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        for layer in self.layers:
            if layer.is_initialized:
                return layer.get_mask_sizes(query_length)
        return query_length, 0


def make_cache(
    own: Layers, cross: Layers | None, past: Any, slots: Any, is_real: Any = None
) -> Any:
    """`is_real` tells a prompt's tokens from padding that comes before them."""
    cache = (_HybridCache if is_recurrent(own) else Cache)(layer_class_to_replicate=FixedLayer)
    cache.layers = [
        RecurrentLayer(x, past, slots, is_real)
        if len(x) > 2
        else FixedLayer(x[0], x[1], past, slots)
        for x in own
    ]
    if cross is None:
        return cache
    cross_cache = Cache(layer_class_to_replicate=FixedLayer)
    cross_cache.layers = [FixedLayer(k, v, 0 if k is None else k.shape[2]) for k, v in cross]
    return EncoderDecoderCache(cache, cross_cache)


def contents(cache: Any) -> Layers:
    return [layer.contents() for layer in cache.layers]


def dense_copy(x: Tensor) -> Tensor:
    """Programs are told apart by their inputs' strides too."""
    return x.clone(memory_format=torch.contiguous_format)


def _release_unless_traced(*buffers: Tensor) -> None:
    if not torch.compiler.is_dynamo_compiling():
        weights.release(buffers)
