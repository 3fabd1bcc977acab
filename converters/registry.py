"""The table from aten ops to converters, and the decorators that fill it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

from torch2xla._compat import _torch
from torch2xla.errors import Error
from torch2xla.graph.ops import op_name

F = TypeVar("F", bound=Callable[..., Any])
Promotion = bool | Literal["exact", "operands"]


class OpName:
    """Spells `aten.add.Tensor` without resolving it, since torch versions differ in their ops."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, part: str) -> OpName:
        if part.startswith("__") and not part.endswith(("shift__", "and__", "or__")):
            raise AttributeError(part)
        return OpName(f"{self._name}.{part}")

    def __str__(self) -> str:
        return self._name


aten = OpName("aten")
prims = OpName("prims")
higher_order = OpName("higher_order")


@dataclass(frozen=True, eq=False)
class Converter:
    fn: Callable[..., Any]
    promote: Promotion = False
    keep: tuple[str, ...] = ()
    dynamic: tuple[str, ...] = ()
    rejects: Callable[..., str | None] | None = None
    builtin: bool = field(default=True, kw_only=True)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fn)


class Table:
    def __init__(self) -> None:
        self.builtin: dict[str, Converter] = {}
        self.custom: dict[str, Converter] = {}
        # Compiled graphs compare this on each call, so a new converter reaches them too.
        self.generation = 0

    def find(self, target: Any) -> Converter | None:
        name = op_name(target)
        return self.custom.get(name) or self.builtin.get(name)


TABLE = Table()


def converter(
    *ops: Any,
    promote: Promotion = False,
    keep: tuple[str, ...] = (),
    dynamic: tuple[str, ...] = (),
    rejects: Callable[..., str | None] | None = None,
) -> Callable[[F], F]:
    """Registers a built-in converter for the given overloads.

    The function takes a Context, then the op's arguments as in its schema: positional ones by
    position and keyword-only ones by name. An argument that the graph omits takes the function's
    default, or else the schema's. Placement arguments (`dtype`, `device`, `layout`, `pin_memory`,
    `memory_format`, `non_blocking`) are dropped unless the function names them.

    promote: how the operands (each argument typed Tensor or Scalar in the schema) arrive. Python
        numbers become 0-d arrays, and the result is cast to the node's dtype.
        True: in the result's dtype, with 16-bit and narrower floats widened to float32.
        "exact": in the result's dtype, not widened. For ops that only move or select values.
        "operands": in the operands' own common dtype. For comparisons, `abs` and the like.
    keep: schema names of arguments that `promote` leaves alone, such as an index or a mask.
    dynamic: schema names of other numeric arguments that may arrive as 0-d arrays, so that a
        number that changes between calls needs no new program.
    rejects: called before compiling as the converter would be, with TensorSpecs in place of
        arrays. It returns why it cannot take them, or None. A rejected node is decomposed if torch
        has a decomposition, and otherwise runs in PyTorch.
    """

    def register(fn: F) -> F:
        entry = Converter(fn, promote, keep, dynamic, rejects)
        for name in map(op_name, ops):
            if name in TABLE.builtin:
                raise Error(f"{name} has two built-in converters.")
            TABLE.builtin[name] = entry
        return fn

    return register


def register_converter(op: Any) -> Callable[[F], F]:
    """Decorates `fn(ctx, *args)`, which takes and returns JAX arrays, as the lowering of `op`.

    It replaces a built-in or earlier converter, in graphs that are already compiled too.
    """
    overloads = _torch.overloads_of(op)
    if not overloads:
        raise Error(
            f"register_converter needs a torch operator, and got {op!r}.\n"
            "Pass an overload such as torch.ops.mylib.op.default."
        )

    def register(fn: F) -> F:
        for overload in overloads:
            TABLE.custom[op_name(overload)] = Converter(fn, builtin=False)
        TABLE.generation += 1
        return fn

    return register
