"""How the time of a first call grows with the number of layers."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

from benchmarks.contenders import CONTENDERS
from benchmarks.timing import timed
from benchmarks.workloads import MINILM, Workload, tokens

KINDS = ("forward", "generate", "train")
SHALLOW, DEEP = 4, 48


def measure_depth(in_new_process: Callable[..., Any], rounds: int) -> dict[str, Any]:
    """For each kind and depth, the median seconds in a new process, and in a used one."""
    samples = defaultdict(list)
    for _ in range(rounds):
        for kind in KINDS:
            for layers in (SHALLOW, DEEP):
                [new] = in_new_process(_first_calls, kind, [layers])
                _, used = in_new_process(_first_calls, kind, [1, layers])
                samples[kind, layers].append((new, used))
    medians = {
        key: list(map(statistics.median, zip(*s, strict=True))) for key, s in samples.items()
    }
    return {
        kind: {"shallow": medians[kind, SHALLOW], "deep": medians[kind, DEEP]} for kind in KINDS
    }


def _first_calls(kind: str, depths: list[int]) -> list[float]:
    return [_first_call(kind, layers) for layers in depths]


def _first_call(kind: str, layers: int) -> float:
    sizes = {**MINILM, "num_hidden_layers": layers, "vocab_size": 8192}

    def model() -> torch.nn.Module:
        if kind == "forward":
            return hf.BertModel(hf.BertConfig(**sizes))
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, use_cache=kind == "generate"))

    workload = Workload("depth", kind, model, tokens(1, 16, labelled=kind == "train"))
    built = workload.build()
    return timed(lambda: CONTENDERS["xla-wrap-uncached"].prepare(workload, *built)())
