"""Costs that the workloads do not show: one call, a deep model's compile, and changing sizes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import transformers as hf

from benchmarks.timing import interleaved, timed
from benchmarks.varied import VARIED, measure_varied
from benchmarks.workloads import MINILM

_OPTIONS = {"cache_dir": False}


def tiny_call() -> dict[str, Any]:
    x = torch.randn(4, 8)
    runs = {
        "aot_eager": torch.compile(lambda: x * 2 + 1, backend="aot_eager"),
        "xla": torch.compile(lambda: x * 2 + 1, backend="xla_jax", options=_OPTIONS),
    }
    torch.testing.assert_close(runs["xla"](), runs["aot_eager"]())
    return interleaved(runs, seconds=20)


@torch.no_grad()
def compile_by_depth() -> dict[str, float]:
    """Seconds for a first call. The one-layer model pays the costs that come once in a process."""
    seconds, ids = {}, torch.randint(1000, (1, 16))
    for layers in (1, 4, 48):
        torch.compiler.reset()
        model = hf.BertModel(hf.BertConfig(**{**MINILM, "num_hidden_layers": layers})).eval()
        compiled = torch.compile(model, backend="xla_jax", options=_OPTIONS)
        seconds[str(layers)] = timed(lambda: compiled(ids))  # noqa: B023
    return seconds


OVERHEADS = {
    "tiny-call": tiny_call,
    "depth": compile_by_depth,
    **{name: partial(measure_varied, name) for name in VARIED},
}
