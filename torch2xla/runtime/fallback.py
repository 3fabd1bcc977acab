"""Runs work in PyTorch in place of XLA, counts it, and tells the user."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch2xla import counters
from torch2xla.errors import FallbackWarning, UnsupportedError, explain, user_line
from torch2xla.graph.facts import Origin
from torch2xla.lowering.support import remedy_for
from torch2xla.runtime import weights

# A line is reported once, however often Dynamo recompiles it.
_reported: set[tuple[str, str | None]] = set()


def run_in_torch(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """The door through which a whole graph leaves for PyTorch."""
    counters.count("torch_calls")
    weights.fetch(*args)
    return function(*args)


def report(cause: str, line: str | None, outcome: str, strict: bool, remedy: str = "") -> None:
    """Warns once for each cause and line of what happens instead. Under `strict`, raises."""
    if strict:
        remedy = f"Remove strict=True to run this in PyTorch. {remedy}"
        raise UnsupportedError(explain(cause, line, remedy.strip()))
    if (cause, line) not in _reported:
        warnings.warn(explain(cause, line, f"{outcome} {remedy}".strip()), FallbackWarning, 2)
        _reported.add((cause, line))


def report_ops(fallbacks: Iterable[tuple[Origin, str]], strict: bool) -> None:
    first_uses: dict[str, tuple[str | None, str]] = {}
    for origin, reason in fallbacks:
        first_uses.setdefault(origin.op, (origin.stack_trace, reason))
    outcome = "It runs in PyTorch, between XLA programs."
    for op, (stack_trace, reason) in first_uses.items():
        report(f"{op} {reason}.", user_line(stack_trace), outcome, strict, remedy_for(reason))


def forget_reports() -> None:
    _reported.clear()
