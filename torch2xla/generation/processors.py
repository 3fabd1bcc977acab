"""transformers' usual logits processors, in a form that a compiled loop can run.

Each is a function of the scores, the steps taken in this run of the loop, the tokens that they
chose, and its own arguments. Numbers are passed as tensors, so a new value needs no compile.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as hf

from torch2xla.generation.padding import edge_padded

Step = tuple[Callable[..., Tensor], tuple[Any, ...]]

_FOREVER = 2**31 - 1  # an exported loop counts in int32
# Top-k keeps every score that ties with the k-th. Top-p looks this far past k for them.
_ROOM_FOR_TIES = 128


def can_translate(processor: Any, prompt_length: int) -> bool:
    return (
        type(processor) in _TRANSLATIONS
        and getattr(processor, "filter_value", -math.inf) == -math.inf
        and bool((_ignored_length(processor) <= prompt_length).all())
        and (type(processor) is not hf.MinPLogitsWarper or processor.min_tokens_to_keep == 1)
    )


def _ignored_length(processor: Any) -> Tensor:
    """How many leading tokens, of each sequence or of all, the repetition penalty spares."""
    length = getattr(processor, "prompt_ignore_length", None)
    return torch.as_tensor(0 if length is None else length).view(-1, 1)


def translate(processors: list[Any], sequences: Tensor, vocabulary: int) -> list[Step]:
    """The processors, for a run of the loop that continues `sequences`."""
    translator = _Translator(sequences, vocabulary)
    return [_TRANSLATIONS[type(processor)](translator, processor) for processor in processors]


class _Translator:
    def __init__(self, sequences: Tensor, vocabulary: int) -> None:
        self.sequences, self.vocabulary = sequences, vocabulary
        # How many scores can still be finite.
        self.candidates = vocabulary

    def number(self, value: float) -> Tensor:
        return self.sequences.new_tensor(value, dtype=torch.float32)

    def members(self, tokens: Any) -> Tensor:
        every = torch.arange(self.vocabulary, device=self.sequences.device)
        return torch.isin(every, torch.as_tensor(tokens, device=every.device))

    def step_at(self, length: int) -> Tensor:
        return self.sequences.new_tensor(length - self.sequences.shape[1], dtype=torch.long)

    def ban(self, tokens: Any, start: int, stop: int) -> Step:
        return _ban, (self.members(tokens), self.step_at(start), self.step_at(stop))

    def force(self, tokens: Any, length: int) -> Step:
        return _force, (self.members(tokens), self.step_at(length))

    def repetition_penalty(self, processor: Any) -> Step:
        tokens = self.sequences.long().clamp(max=self.vocabulary)
        index = torch.arange(tokens.shape[1], device=tokens.device)
        ignored = edge_padded(_ignored_length(processor).to(index.device), 0, len(tokens))
        tokens.masked_fill_(index < ignored, self.vocabulary)
        seen = tokens.new_zeros(len(tokens), self.vocabulary + 1, dtype=torch.bool)
        return _penalize, (seen.scatter_(1, tokens, True), self.number(processor.penalty))

    def top_k(self, processor: Any) -> Step:
        k = min(processor.top_k, self.vocabulary)
        self.candidates = min(self.candidates, k + _ROOM_FOR_TIES)
        return _top_k, (k,)

    def top_p(self, processor: Any) -> Step:
        dropped_mass = self.number(1 - processor.top_p)
        return _top_p, (dropped_mass, processor.min_tokens_to_keep, self.candidates)


_TRANSLATIONS: dict[type, Callable[[_Translator, Any], Step]] = {
    hf.TemperatureLogitsWarper: lambda t, p: (_divide, (t.number(p.temperature),)),
    hf.TopKLogitsWarper: _Translator.top_k,
    hf.TopPLogitsWarper: _Translator.top_p,
    hf.MinPLogitsWarper: lambda t, p: (_min_p, (t.number(p.min_p),)),
    hf.RepetitionPenaltyLogitsProcessor: _Translator.repetition_penalty,
    hf.MinLengthLogitsProcessor: lambda t, p: t.ban(p.eos_token_id, 0, p.min_length),
    hf.MinNewTokensLengthLogitsProcessor: lambda t, p: t.ban(
        p.eos_token_id, 0, p.prompt_length_to_skip + p.min_new_tokens
    ),
    hf.SuppressTokensLogitsProcessor: lambda t, p: t.ban(p.suppress_tokens, 0, _FOREVER),
    hf.SuppressTokensAtBeginLogitsProcessor: lambda t, p: t.ban(
        p.begin_suppress_tokens, p.begin_index, p.begin_index + 1
    ),
    hf.ForcedBOSTokenLogitsProcessor: lambda t, p: t.force(p.bos_token_id, 1),
    hf.ForcedEOSTokenLogitsProcessor: lambda t, p: t.force(p.eos_token_id, p.max_length - 1),
    hf.LogitNormalization: lambda t, p: (_normalize, ()),
}


def _divide(scores: Tensor, step: Tensor, chosen: Tensor, temperature: Tensor) -> Tensor:
    return scores / temperature


def _normalize(scores: Tensor, step: Tensor, chosen: Tensor) -> Tensor:
    return scores.log_softmax(-1)


def _ban(
    scores: Tensor, step: Tensor, chosen: Tensor, tokens: Tensor, start: Tensor, stop: Tensor
) -> Tensor:
    return scores.masked_fill(tokens & (start <= step) & (step < stop), -math.inf)


def _force(scores: Tensor, step: Tensor, chosen: Tensor, tokens: Tensor, at: Tensor) -> Tensor:
    return torch.where(step == at, torch.where(tokens, 0.0, -math.inf), scores)


def _penalize(scores: Tensor, step: Tensor, chosen: Tensor, seen: Tensor, by: Tensor) -> Tensor:
    # The unused part of `chosen` holds a token that has been seen already.
    seen = seen.scatter(1, chosen.clamp(max=scores.shape[1]), True)[:, :-1]
    return torch.where(seen, torch.where(scores < 0, scores * by, scores / by), scores)


def _top_k(scores: Tensor, step: Tensor, chosen: Tensor, k: int) -> Tensor:
    return scores.masked_fill(scores < scores.topk(k).values[:, -1:], -math.inf)


def _min_p(scores: Tensor, step: Tensor, chosen: Tensor, share: Tensor) -> Tensor:
    probabilities = scores.softmax(-1)
    too_rare = probabilities < share * probabilities.amax(-1, keepdim=True)
    return scores.masked_fill(too_rare, -math.inf)


def _top_p(
    scores: Tensor, step: Tensor, chosen: Tensor, dropped_mass: Tensor, least: int, candidates: int
) -> Tensor:
    """Finds the lowest score that stays from the candidates alone, which spares a full sort."""
    ascending = scores.topk(candidates).values.flip(-1)
    dropped = (ascending.softmax(-1).cumsum(-1) <= dropped_mass).sum(-1, keepdim=True)
    dropped = dropped.clamp(max=max(candidates - least, 0))
    lowest = ascending.gather(1, dropped)
    # Of equal scores, a stable sort drops the earliest tokens first.
    dropped_ties = dropped - (ascending < lowest).sum(-1, keepdim=True)
    ties = scores == lowest
    drop = (scores < lowest) | (ties & (ties.cumsum(-1, dtype=torch.int32) <= dropped_ties))
    return scores.masked_fill(drop, -math.inf)
