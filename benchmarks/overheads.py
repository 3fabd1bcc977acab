"""Costs that the workloads do not show: one call, and changing sizes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from benchmarks.timing import interleaved
from benchmarks.varied import VARIED, measure_varied

_OPTIONS = {"cache_dir": False}


def tiny_call() -> dict[str, Any]:
    x = torch.randn(4, 8)
    runs = {
        "aot_eager": torch.compile(lambda: x * 2 + 1, backend="aot_eager"),
        "xla": torch.compile(lambda: x * 2 + 1, backend="xla_jax", options=_OPTIONS),
    }
    torch.testing.assert_close(runs["xla"](), runs["aot_eager"]())
    return interleaved(runs, seconds=20)


OVERHEADS = {
    "tiny-call": tiny_call,
    **{name: partial(measure_varied, name) for name in VARIED},
}
