"""Which decomposition rewrites an op that has no converter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch2xla import _torch


def find_decomposition(op: Any) -> Callable[..., Any] | None:
    if op in _torch.decomposition_table:
        return _torch.decomposition_table[op]
    return op.decompose if _torch.is_composite(op) else None
