"""A cache's contents in buffers of fixed size, for the length of one `generate` call."""

from __future__ import annotations

from itertools import chain, zip_longest
from typing import Any

import torch
from transformers import cache_utils as hf

from torch2xla._compat import _transformers
from torch2xla.generation.layers import Layers, dense_copy, is_recurrent, map_layers, map_states
from torch2xla.generation.padding import cache_size, with_rows, zero_padded
from torch2xla.runtime import weights

# A cache starts with room for at most this many new tokens, however high the length limit is.
MAX_RESERVED = 512

_CACHES = (hf.DynamicCache, hf.StaticCache)
_LAYERS = (
    hf.DynamicLayer,
    hf.DynamicSlidingWindowLayer,
    hf.StaticLayer,
    hf.StaticSlidingWindowLayer,
)


def why_not_fixed(cache: Any) -> str | None:
    """Why this cache's contents cannot move to fixed buffers, or None."""
    for part in _parts(cache):
        if type(part) not in _CACHES:
            return f"it uses a {type(part).__name__}"
        if part.offloading:
            return "its cache is offloaded"
        recurrent = [x for x in part.layers if type(x) in _transformers.RECURRENT_LAYERS]
        known = (*_LAYERS, *_transformers.RECURRENT_LAYERS, _transformers.EMPTY_LAYER)
        for layer in part.layers:
            if type(layer) not in (known if recurrent and part is cache else _LAYERS):
                return f"its cache has a {type(layer).__name__}"
        if any(layer.number_of_states != 1 for layer in recurrent):
            return "its layers have several recurrent states each"
        if any(layer.record_past for layer in recurrent):
            return "its recurrent state has to be able to go back"
    return None


def unmasked_window(model: Any, cache: Any) -> int | None:
    """The least window that only the cache applies. Fixed buffers keep what it would forget."""
    windows = list(map(_transformers.window_of, _parts(cache)[0].layers))
    if not any(windows):
        return None
    # A StaticCache that is shorter than the window has its own length as that.
    unmasked = (
        window
        for window, masked in zip_longest(windows, _transformers.masked_windows(model))
        if window and not (masked and (cache.is_compileable or masked <= window))
    )
    return min(unmasked, default=None)


def has_recurrent_state(cache: Any) -> bool:
    layers = getattr(cache, "layers", ())
    return any(type(layer) in _transformers.RECURRENT_LAYERS for layer in layers)


def _parts(cache: Any) -> tuple[Any, ...]:
    if type(cache) is hf.EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return (cache,)


class FixedCache(hf.DynamicCache):
    """Stands in for the cache that `generate` made or was given, and fills that in at the end.

    To transformers it looks like a dynamic cache, so masks and inputs arrive unpadded.
    """

    is_compileable = False
    is_croppable = True

    def __init__(self, real: Any, new_tokens: int) -> None:
        hf.Cache.__init__(self, layers=_parts(real)[0].layers)
        self.real, self._reserved = real, min(new_tokens, MAX_RESERVED)
        self.is_kept = _transformers.is_the_callers(real)
        self.least_capacity = 0
        self.load()

    def load(self) -> None:
        """Takes the real cache's contents, with no padding yet."""
        own, *cross = _parts(self.real)
        self.length = self._first_new = int(own.get_seq_length())
        # The sequences of the batch, and how many the buffers have. Zero until the first call.
        self.capacity = self.rows = self.padded_rows = 0
        self.own: Layers = read(own)
        self.cross: Layers | None = read(cross[0]) if cross else None
        self.is_recurrent = is_recurrent(self.own)
        # The encoder's length without padding. None while the real cache needs nothing of `cross`.
        self.cross_length: int | None = None

    def reserve(self, length: int) -> None:
        """Makes room for `length` tokens. New buffers take the expected new tokens too."""
        if length > self.capacity:
            wanted = length if self.capacity else length + self._reserved
            self.capacity = cache_size(max(wanted, self.least_capacity), self.is_kept)
            self.own = map_layers(self.own, self._in_new_buffer)

    def set_rows(self, rows: int, padded_rows: int) -> None:
        self.rows, self.padded_rows = rows, padded_rows
        self.own, self.cross = with_rows((self.own, self.cross), rows, padded_rows)

    def keep_on_device(self) -> None:
        """For a device that torch cannot see. Whatever reads the buffers here fetches them."""
        weights.keep_cache(chain(*self.own, *(self.cross or ())))

    def _in_new_buffer(self, states: torch.Tensor) -> torch.Tensor:
        weights.fetch(states)
        return zero_padded(states[:, :, : self.length], 2, self.capacity)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """In place, so the buffers stay XLA's. Beams of one input share its encoder states."""
        if not torch.equal(beam_idx.cpu(), torch.arange(len(beam_idx), dtype=beam_idx.dtype)):
            weights.release(chain(*self.own))

            def reorder(states: torch.Tensor) -> None:
                states[: self.rows] = states[beam_idx.to(states.device)]

            map_layers(self.own, lambda states: reorder(states[:, :, : self.length]))
            map_states(self.own, reorder)

    def crop(self, tokens_to_remove: int) -> None:
        self.length -= abs(int(tokens_to_remove))

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.real.activate_past_recording(**kwargs)

    def write_back(self) -> Any:
        """The real cache, as eager would have left it."""
        own, *cross = _parts(self.real)
        weights.fetch(*chain(*self.own))
        _append(own, self.own, self.rows, self._first_new, self.length)
        if self.cross and self.cross_length is not None:
            _append(cross[0], self.cross, self.rows, 0, self.cross_length)
            self.real.is_updated.update(dict.fromkeys(range(len(self.cross)), True))
        self._first_new, self.cross_length = self.length, None
        return self.real


def read(cache: Any) -> Layers:
    """Each layer's keys and values by index in the sequence, and copies of any recurrent states.

    Those that left a sliding window are zeros.
    """
    length = int(cache.get_seq_length())

    def by_index(states: torch.Tensor) -> torch.Tensor:
        forgotten = length - states.shape[2]
        if forgotten > 0:
            return torch.nn.functional.pad(states, (0, 0, forgotten, 0))
        return states[:, :, :length]

    def held(layer: Any) -> tuple[Any, ...]:
        has_keys = isinstance(layer, hf.CacheLayerMixin) and layer.get_seq_length()
        pair = (layer.keys, layer.values) if has_keys else (None, None)
        is_plain = type(layer) not in _transformers.RECURRENT_LAYERS
        return pair if is_plain else (*pair, *_transformers.read_states(layer))

    if not (length or has_recurrent_state(cache)):
        return []
    return map_states(map_layers(list(map(held, cache.layers)), by_index), dense_copy)


def _append(cache: Any, layers: Layers, rows: int, start: int, stop: int) -> None:
    if stop <= start:
        return
    for index, (keys, values, *states) in enumerate(map_states(layers, lambda x: x[:rows])):
        if keys is not None:
            cache.update(keys[:rows, :, start:stop], values[:rows, :, start:stop], index)
        if states:
            _transformers.write_states(cache.layers[index], states[0], states[1], stop)
