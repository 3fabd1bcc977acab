"""Private torch names, and the differences between supported torch versions."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._dynamo.exc import ShortenTraceback
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = ["HigherOrderOperator", "OpOverload", "ShortenTraceback"]

Decompositions = dict[Any, Callable[..., Any]]


class Argument(NamedTuple):
    name: str
    type: str
    default: Any
    keyword_only: bool


@cache
def schema_arguments(op: OpOverload) -> tuple[Argument, ...]:
    return tuple(
        Argument(a.name, str(a.real_type), a.default_value, a.kwarg_only)
        for a in op._schema.arguments
    )


def is_view(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.is_view


def is_mutable(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def overloads_of(op: Any) -> list[Any]:
    """The overloads meant by an overload, a packet or a `torch.library.custom_op`."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, (OpOverload, HigherOrderOperator)) else []
