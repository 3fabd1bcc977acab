"""Process-wide counts of what ran where."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stats:
    xla_compiles: int
    """Programs that XLA compiled."""
    cache_hits: int
    """Programs loaded from the disk cache."""
    xla_calls: int
    """Runs of an XLA program."""
    torch_calls: int
    """Runs of a graph in PyTorch, as for a new shape or under a dispatch mode."""
    fallback_ops: dict[str, int]
    """For each op that XLA could not take, how often it ran in PyTorch."""
    compile_seconds: float = field(default=0.0, compare=False)
    """How long callers have waited for tracing, compiling and the disk cache."""
    traces: int = 0
    """Python frames that Dynamo traced for `wrap` and `train_step`."""


_lock = threading.Lock()
_events: Counter[str] = Counter()
_fallback_ops: Counter[str] = Counter()
_seconds_waited = 0.0


def count(event: str) -> None:
    with _lock:
        _events[event] += 1


def count_fallbacks(ops: Iterable[str]) -> None:
    with _lock:
        _fallback_ops.update(ops)


def count_waiting(seconds: float) -> None:
    global _seconds_waited
    with _lock:
        _seconds_waited += seconds


def stats() -> Stats:
    """A snapshot of the counts since the process started."""
    with _lock:
        return Stats(
            xla_compiles=_events["xla_compiles"],
            cache_hits=_events["cache_hits"],
            xla_calls=_events["xla_calls"],
            torch_calls=_events["torch_calls"],
            fallback_ops=dict(_fallback_ops),
            compile_seconds=_seconds_waited,
            traces=_events["traces"],
        )
