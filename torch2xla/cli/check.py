"""torch2xla check: compiles one model, and compares its answers and speed with eager's."""

from __future__ import annotations

import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torch2xla.cli.models import built_in, from_hugging_face
from torch2xla.cli.progress import progress
from torch2xla.counters import stats
from torch2xla.diagnostics import explain
from torch2xla.errors import FallbackWarning

# As a share of each output's largest value.
TOLERANCE = 1e-4
_TIMING_SECONDS = 3
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 200


@torch.no_grad()
def check(name: str | None) -> bool:
    """Prints the findings, and says whether the answers match."""
    title = name or "a built-in transformer"
    torch.manual_seed(0)
    with progress(f"Loading {title}"):
        model, inputs = from_hugging_face(name) if name else built_in()
        expected = model(**inputs)

    # An empty cache gives the true compile time, and spares the second compile most of it.
    with (
        tempfile.TemporaryDirectory() as cache_dir,
        warnings.catch_warnings(action="ignore", category=FallbackWarning),
    ):
        with progress("Compiling"):
            report = explain(model, (), inputs, cache_dir=cache_dir)
        with progress("Comparing with eager"):
            compiled = torch.compile(model, backend="xla_jax", options={"cache_dir": cache_dir})
            compiled(**inputs)
            before = stats()
            error = largest_error(compiled(**inputs), expected)
            after = stats()
            eager, xla = _median_seconds([lambda: model(**inputs), lambda: compiled(**inputs)])

    outside = [op for op, n in after.fallback_ops.items() if n > before.fallback_ops.get(op, 0)]
    if after.xla_calls == before.xla_calls:
        outside, verdict = ["everything"], "FAILED: nothing ran on XLA."
    elif error <= TOLERANCE:
        verdict = "OK: the answers match eager's."
    else:
        verdict = "FAILED: the answers differ. Compile with verify=True to find the op."
    shapes = ", ".join(f"{key} {list(value.shape)}" for key, value in inputs.items())
    print(
        f"\n{report}\n",
        f"Model        {title} ({type(model).__name__}), float32 on the CPU",
        f"Inputs       {shapes}",
        f"Difference   {error:.1e} of the largest output (limit {TOLERANCE:.0e})",
        f"Compile time {report.total_seconds:.1f} s",
        f"Speed-up     {eager / xla:.2f}x (eager {eager * 1e3:.2f} ms, XLA {xla * 1e3:.2f} ms)",
        f"Outside XLA  {', '.join(outside) or 'no ops'}; {len(report.graph_breaks)} graph breaks",
        verdict,
        sep="\n",
    )
    return verdict.startswith("OK")


def largest_error(actual: Any, expected: Any) -> float:
    """Over all output tensors. A wrong shape, dtype, NaN or infinity counts as infinite."""
    ours, theirs = list(_tensors(actual)), list(_tensors(expected))
    if not theirs or [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return math.inf
    return max(map(_error, ours, theirs))


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    scale = expected.nan_to_num(0, 0, 0).abs().max()
    return ((actual - expected)[~same].abs().max() / scale).nan_to_num(math.inf, math.inf).item()


def _tensors(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, (Mapping, tuple, list)):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(item)


def _median_seconds(calls: list[Callable[[], Any]]) -> list[float]:
    """The calls take turns, so that a busy machine slows them alike."""
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + _TIMING_SECONDS
    for finished in range(_MOST_ROUNDS):
        if finished >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for call, seconds in zip(calls, samples, strict=True):
            # An untimed call lets the other library's idle threads stop spinning.
            call()
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return list(map(statistics.median, samples))
