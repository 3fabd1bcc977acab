"""Tells the user about ops that run in PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from torch import fx

from torch2xla.errors import FallbackWarning, UnsupportedError, explain
from torch2xla.graph.ops import op_name, where
from torch2xla.lowering.support import remedy_for

# A line is reported once, however often Dynamo recompiles it.
_reported: set[tuple[str, str | None]] = set()


def report_fallbacks(fallbacks: Iterable[tuple[fx.Node, str]], strict: bool) -> None:
    first_uses: dict[str, tuple[fx.Node, str]] = {}
    for node, reason in fallbacks:
        first_uses.setdefault(op_name(node.target), (node, reason))
    for op, (node, reason) in first_uses.items():
        cause, line = f"{op} {reason}.", where(node)
        if strict:
            remedy = f"Remove strict=True to run this op in PyTorch. {remedy_for(reason)}"
            raise UnsupportedError(explain(cause, line, remedy))
        if (op, line) not in _reported:
            remedy = f"It runs in PyTorch, between XLA programs. {remedy_for(reason)}"
            warnings.warn(explain(cause, line, remedy), FallbackWarning, stacklevel=2)
            _reported.add((op, line))


def forget_reports() -> None:
    _reported.clear()
