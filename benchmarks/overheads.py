"""Costs that the workloads do not show: one call, the Trainer and exports."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

import torch

from benchmarks.timing import interleaved

_OPTIONS = {"cache_dir": False}


def tiny_call() -> dict[str, Any]:
    x = torch.randn(4, 8)
    runs = {
        "aot_eager": torch.compile(lambda: x * 2 + 1, backend="aot_eager"),
        "xla": torch.compile(lambda: x * 2 + 1, backend="xla_jax", options=_OPTIONS),
    }
    torch.testing.assert_close(runs["xla"](), runs["aot_eager"]())
    return interleaved(runs, seconds=20)


def _script(name: str, *argv: str) -> dict[str, Any]:
    """Imported late, since a first call has to pay for importing JAX."""
    return import_module(f"benchmarks.{name}").main(list(argv))


OVERHEADS = {
    "tiny-call": tiny_call,
    "trainer": partial(_script, "trainer"),
    "exported-token": partial(_script, "export_generate"),
    "exported-token-int8": partial(_script, "export_generate", "--int8"),
}
