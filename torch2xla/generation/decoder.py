"""Runs the model for `generate`: pads its inputs, calls a compiled step, and crops the outputs.

Padding goes on the right, where a causal model cannot see it, and later tokens overwrite it. So
every token has the position and the cache slot that it has in eager. For a recurrent model,
recurrent.py moves it to the front for the length of the call.
"""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from torch2xla._compat import _transformers
from torch2xla._compat._torch import dynamo, pytree
from torch2xla.errors import FallbackWarning, explain, user_line
from torch2xla.generation import buckets, encoder, recurrent
from torch2xla.generation.buckets import edge_padded, zero_padded
from torch2xla.generation.cache import FixedCache
from torch2xla.generation.layers import has_keys, map_layers
from torch2xla.generation.programs import Programs
from torch2xla.generation.steps import CACHE, DECODER_ONLY, ENCODER_DECODER, forward_step
from torch2xla.generation.support import has_tensors, position_limit
from torch2xla.runtime import weights


class Decoder:
    def __init__(self, model: Any, programs: Programs) -> None:
        self.model, self.programs = model, programs
        self.names = ENCODER_DECODER if model.config.is_encoder_decoder else DECODER_ONLY
        # A hook would see the padding, and could not run once per token inside a loop.
        self.is_hooked = dynamo.has_users_hooks(model)
        self._steps_keep_shape = _transformers.has_stock_steps(model)
        self._encoder_inputs: dict[str, Any] | None = None
        self._encoder_length = 0
        self.is_placed = weights.placement_of(model.parameters(), programs.options) is not None

    def __call__(self, cache: FixedCache, inputs: dict[str, Any]) -> Any:
        names, past = self.names, cache.length
        tokens = inputs[names.embeds if inputs.get(names.ids) is None else names.ids]
        length, wanted_logits = tokens.shape[1], inputs.get("logits_to_keep")
        if not cache.rows:
            rows = len(tokens)
            cache.set_rows(rows, buckets.batch_bucket(rows) if self._can_add_rows(inputs) else rows)
        is_bucketed = self._steps_keep_shape if length == 1 else self._can_pad(inputs)
        if cache.is_recurrent and length > 1 and is_bucketed:
            results = None if past else self._recurrent_prompt(cache, inputs, tokens)
            kind, fields, own, cross = results or self._forward(cache, inputs, tokens, False)
        else:
            kind, fields, own, cross = self._forward(cache, inputs, tokens, is_bucketed)

        cache.length += length
        cache.own = own or cache.own
        if cross:
            cache.cross, cache.cross_length = cross, self._encoder_length
        fields = {k: self._cropped(k, v, length, cache.length) for k, v in fields.items()}
        if cache.rows < cache.padded_rows:
            fields = pytree.tree_map_only(
                Tensor, lambda x: x[: cache.rows] if x.ndim else x, fields
            )
        if isinstance(wanted_logits, int):
            fields["logits"] = fields["logits"][:, -wanted_logits:]
        return kind(**fields, **{CACHE: cache})

    def _forward(
        self, cache: FixedCache, inputs: dict[str, Any], tokens: Tensor, is_bucketed: bool
    ) -> Any:
        past, length = cache.length, tokens.shape[1]
        size = self._bucket(inputs, past, length) if is_bucketed else length
        if past:
            cache.reserve(past + size)
        # A recurrent layer takes the mask's last entries to be those of the new tokens.
        is_mask_padded = past and not (cache.is_recurrent and length > 1)
        mask_size = cache.capacity if is_mask_padded else past + size
        inputs = self.with_fixed_shapes(cache, inputs, tokens, mask_size)
        if length > 1 and is_bucketed:
            self._pad_tokens(inputs, length, size)
        slots = torch.arange(past, past + size, device=tokens.device) if past else None
        step = (
            self.programs.bucketed(forward_step, inputs, cache.capacity)
            if is_bucketed
            else self.programs.unbucketed(forward_step)
        )
        return step(self.model, inputs, cache.own, cache.cross, slots)

    def _recurrent_prompt(self, cache: FixedCache, inputs: dict[str, Any], tokens: Tensor) -> Any:
        """None if padding would change the results."""
        model, length = self.model, tokens.shape[1]
        size = self._bucket(inputs, 0, length)
        inputs = self.with_fixed_shapes(cache, inputs, tokens, size)
        self._pad_tokens(inputs, length, size)
        step = self.programs.bucketed(recurrent.prompt_step, inputs)
        reason = self.programs.padding_trials.obtain(
            (weakref.ref(model), recurrent.zero_biases(model)),
            lambda: recurrent.why_padding_shows(step, model, inputs, cache.own),
        )
        if reason is None:
            return step(model, inputs, cache.own, inputs[self.names.mask].new_tensor(length))
        cause = f"generate cannot pad this {type(model).__name__}'s prompts, since {reason}."
        remedy = "The results are the same, but each length of prompt is a new shape."
        warnings.warn(explain(cause, user_line(), remedy), FallbackWarning, stacklevel=2)
        return None

    def with_fixed_shapes(
        self, cache: FixedCache, inputs: dict[str, Any], tokens: Tensor, mask_size: int
    ) -> dict[str, Any]:
        """The inputs without the cache, and with a padded mask and padded encoder states."""
        inputs = {name: value for name, value in inputs.items() if name != CACHE}
        batch, length = tokens.shape[:2]
        mask = inputs.get(self.names.mask)
        # Without keys, nothing is left of earlier tokens for a mask to hide.
        if not (cache.is_recurrent and cache.length) or has_keys(cache.own):
            if mask is None:
                mask = tokens.new_ones(batch, cache.length + length, dtype=torch.long)
            inputs[self.names.mask] = zero_padded(mask[:, :mask_size].long(), 1, mask_size)
        if (positions := inputs.get(self.names.positions)) is not None:
            inputs[self.names.positions] = zero_padded(positions, -1, length)
        inputs["return_dict"] = True
        encoded = {} if cache.cross is None else self._padded_encoder_inputs(cache, inputs)
        own = {name: value for name, value in inputs.items() if name not in encoded}
        inputs = {**buckets.with_rows(own, batch, cache.padded_rows), **encoded}
        if self.is_placed:
            cache.keep_on_device()
        return dict(sorted(inputs.items()))  # Dynamo guards on the order

    def _padded_encoder_inputs(self, cache: FixedCache, inputs: dict[str, Any]) -> dict[str, Any]:
        if self._encoder_inputs is None:
            self._encoder_length = inputs["encoder_outputs"][0].shape[1]
            padded = encoder.padded_for_decoder(self.model, inputs)
            self._encoder_inputs = buckets.with_rows(padded, cache.rows, cache.padded_rows)
            size = self._encoder_inputs["encoder_outputs"][0].shape[1]
            cache.cross = map_layers(cache.cross or [], lambda x: zero_padded(x, 2, size))
        return self._encoder_inputs

    def _knows(self, inputs: dict[str, Any]) -> bool:
        """Whether we know, of every tensor, if it has an entry per token. Images may not."""
        known = {*self.names, *encoder.INPUTS, "token_type_ids"}
        unknown = [value for name, value in inputs.items() if name not in known]
        return not (self.is_hooked or has_tensors(unknown))

    def _can_pad(self, inputs: dict[str, Any]) -> bool:
        return self._knows(inputs) and not self._shows_padding(inputs)

    def _can_add_rows(self, inputs: dict[str, Any]) -> bool:
        positions = inputs.get(self.names.positions)
        # A router's outputs have a row for each token, and its loss is over the whole batch.
        is_routed = getattr(self.model.config, "output_router_logits", False)
        return (
            self._steps_keep_shape
            and self._knows(inputs)
            and (positions is None or positions.ndim == 2)
            and not (is_routed or inputs.get("output_router_logits"))
        )

    def _shows_padding(self, inputs: dict[str, Any]) -> bool:
        """A left-padded token has no key to see, so plain attention spreads it over all of them."""
        mask = inputs.get(self.names.mask)
        is_recorded = inputs.get("output_attentions") or inputs.get("output_hidden_states")
        return bool(is_recorded and mask is not None and not mask[:, 0].all())

    def _bucket(self, inputs: dict[str, Any], past: int, length: int) -> int:
        if length == 1:
            return 1
        is_coarse = past > 0 and length > buckets.MIN_PROMPT
        size = buckets.prompt_bucket(
            length, buckets.MIN_COARSE_PROMPT if is_coarse else buckets.MIN_PROMPT
        )
        if inputs.get(self.names.positions) is None:  # the model will count on into the padding
            size = min(size, max(position_limit(self.model) - past, length))
        return size

    def _pad_tokens(self, inputs: dict[str, Any], length: int, size: int) -> None:
        names = self.names
        for name in (names.ids, names.embeds, names.positions, "token_type_ids"):
            if inputs.get(name) is not None:
                inputs[name] = edge_padded(inputs[name], 1 if name == names.embeds else -1, size)
        if "logits_to_keep" in inputs:
            last = inputs[names.mask].new_tensor([length - 1])
            inputs["logits_to_keep"] = last if inputs["logits_to_keep"] == 1 else 0

    def _cropped(self, name: str, value: Any, length: int, total: int) -> Any:
        if name == "logits":
            return value[:, :length]
        if name in ("hidden_states", "decoder_hidden_states"):
            return tuple(x if x is None else x[..., :length, :] for x in value)
        if name in ("attentions", "decoder_attentions", "cross_attentions"):
            keys = self._encoder_length if name == "cross_attentions" else total
            return tuple(x if x is None else x[..., :length, :keys] for x in value)
        return value
