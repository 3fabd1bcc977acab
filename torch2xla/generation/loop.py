"""Greedy search and sampling, with many tokens decoded in each call of XLA."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.generation import EosTokenCriteria, MaxLengthCriteria

from torch2xla._compat import _transformers
from torch2xla.generation import processors
from torch2xla.generation.buckets import with_rows, zero_padded
from torch2xla.generation.cache import FixedCache
from torch2xla.generation.decoder import Decoder
from torch2xla.generation.steps import CACHE, decode_step
from torch2xla.generation.support import has_plain_inputs

# XLA cannot be interrupted, so it comes back this often.
MAX_STEPS = 64
# Sampling draws a number for every token of the vocabulary, for all of a run's steps beforehand.
MAX_NOISE = 2**20
# Off the CPU, each return to Python leaves the device idle.
MAX_NOISE_ON_DEVICE = 2**24


def can_loop(
    decoder: Decoder, prompt: Tensor, logits_processor: Any, stopping_criteria: Any, config: Any
) -> bool:
    """Whether nothing needs to run in Python between two tokens."""
    model = decoder.model
    kinds = {type(criterion) for criterion in stopping_criteria}
    records = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
    return (
        not decoder.is_hooked
        and _transformers.has_stock_steps(model)
        and has_plain_inputs(model)
        and {MaxLengthCriteria} <= kinds <= {MaxLengthCriteria, EosTokenCriteria}
        and all(processors.can_translate(p, prompt.shape[1]) for p in logits_processor)
        and not (config.return_dict_in_generate and any(getattr(config, r) for r in records))
        and not config.is_assistant
    )


def sample(
    wrapper: Any,
    sequences: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    config: Any,
    model_kwargs: dict[str, Any],
) -> Tensor:
    """The prompts with their continuations. The first token is picked in PyTorch."""
    output, model_kwargs = _transformers.prefill(wrapper, sequences, config, model_kwargs)
    scores = logits_processor(sequences, output.logits[:, -1].to(torch.float32, copy=True))
    token = scores.softmax(-1).multinomial(1) if config.do_sample else scores.argmax(-1, True)
    sequences = torch.cat([sequences, token], dim=1)
    unfinished = ~stopping_criteria(sequences, None)
    if not unfinished.any():
        return sequences
    inputs = wrapper.prepare_inputs_for_generation(
        sequences, next_sequence_length=1, **model_kwargs
    )
    loop = _Loop(inputs, logits_processor, stopping_criteria, config, scores.shape[1])
    while unfinished.any() and sequences.shape[1] < loop.max_length:
        tokens, unfinished = loop.run(sequences, unfinished)
        sequences = torch.cat([sequences, tokens], dim=1)
    return sequences


class _Loop:
    def __init__(
        self, inputs: dict[str, Any], logits_processor: Any, criteria: Any, config: Any, width: int
    ) -> None:
        self.cache: FixedCache = inputs[CACHE]
        self.decoder: Decoder = self.cache.decoder
        self.inputs, self.first_past = inputs, self.cache.length
        self.processors, self.samples, self.vocabulary = logits_processor, config.do_sample, width
        self.max_length = min(c.max_length for c in criteria if type(c) is MaxLengthCriteria)
        stops = [c.eos_token_id.flatten() for c in criteria if type(c) is EosTokenCriteria]
        self.stops = torch.cat(stops).tolist() if stops else [-1]
        self.pad = _transformers.pad_token(config)

    def run(self, sequences: Tensor, unfinished: Tensor) -> tuple[Tensor, Tensor]:
        """Some more tokens, and which sequences go on after them."""
        cache, rows, new = self.cache, len(sequences), sequences.new_tensor
        batch = cache.padded_rows
        sequences = with_rows(sequences, rows, batch)
        cache.reserve(cache.length + 1)
        size = MAX_STEPS
        if self.samples:
            is_on_cpu = sequences.is_cpu and not self.decoder.is_placed
            most = MAX_NOISE if is_on_cpu else MAX_NOISE_ON_DEVICE
            size = max(1, min(size, most // (batch * self.vocabulary)))
        steps = min(size, self.max_length - sequences.shape[1], cache.capacity - cache.length)
        token = sequences.new_empty(batch, 1).copy_(sequences[:, -1:])
        inputs = self._inputs(token[:rows])
        state = {
            "count": new(0),
            "token": token,
            "chosen": token.repeat(1, size),
            "unfinished": zero_padded(unfinished, 0, batch),
        }
        plan = {
            "past": new(cache.length),
            "steps": new(steps),
            "stops": new(self.stops),
            "pad": new(self.pad),
            "processors": processors.translate(self.processors, sequences, self.vocabulary),
            "noise": None,
        }
        step = self.decoder.programs.bucketed(decode_step, inputs, size)
        with self._noise(plan, (size, batch, self.vocabulary), steps):
            goes_on = True
            while goes_on:  # once only, unless the step has a graph break or an op in PyTorch
                chosen, unfinished, done, goes_on = step(
                    self.decoder.model, inputs, cache.own, cache.cross, state, plan
                )
            cache.length += int(done)
        return chosen[:rows, : int(done)], unfinished[:rows]

    def _inputs(self, token: Tensor) -> dict[str, Any]:
        cache, names = self.cache, self.decoder.names
        inputs = self.decoder.with_fixed_shapes(cache, self.inputs, token, cache.capacity)
        if inputs.get(names.mask) is not None:
            inputs[names.mask][:, self.first_past :] = 1
        if inputs.get(names.positions) is not None:
            inputs[names.positions] += cache.length - self.first_past
        del inputs[names.ids]
        return inputs

    @contextmanager
    def _noise(self, plan: dict[str, Any], shape: tuple[int, ...], steps: int) -> Iterator[None]:
        """Draws what torch.multinomial would, so a seed gives eager's tokens and final state."""
        if not self.samples:
            yield
            return
        device, start = plan["past"].device, self.cache.length
        generator = (
            torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else torch.default_generator
        )
        noise = plan["noise"] = torch.ones(shape, dtype=torch.float32, device=device)
        states = []
        for row in noise[:steps]:
            row[: self.cache.rows].exponential_()
            states.append(generator.get_state())
        yield
        if torch.equal(generator.get_state(), states[-1]):  # else another thread has drawn since
            generator.set_state(states[self.cache.length - start - 1])
