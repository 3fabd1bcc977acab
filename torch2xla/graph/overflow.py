"""Restores eager's error for a Python number that an op cannot take in its tensors' dtype."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_true

from torch2xla._compat import _torch
from torch2xla.graph.facts import facts, note
from torch2xla.graph.ops import arguments
from torch2xla.graph.spec import TensorSpec

aten = torch.ops.aten

_SIZED_BY_NUMBERS = (aten.arange, aten.range)
_REFUSAL = re.compile("without overflow|negative integer powers")


def check_overflow(traced: fx.Node, copy: fx.Node) -> None:
    """Puts a failing check before the copy of a traced node, if eager would raise there."""
    if not isinstance(traced.target, _torch.OpOverload) or not _torch.is_fixed_op(traced.target):
        return
    named = arguments(traced)
    kinds = {argument.name: argument.type for argument in _torch.schema_arguments(traced.target)}
    numbers = [name for name, kind in kinds.items() if "number" in kind and named[name] is not None]
    if not numbers or traced.target.overloadpacket in _SIZED_BY_NUMBERS:
        return
    values: Any = dict(fx.node.map_arg(named, lambda node: node.meta.get("val")))  # type: ignore[arg-type]
    tensors = [x for x in (traced.meta.get("val"), *values.values()) if isinstance(x, Tensor)]
    dtypes = {x.dtype for x in tensors} - {torch.bool}
    for name in numbers:
        for dtype in dtypes if isinstance(values[name], (int, float, SymInt)) else ():
            if message := _eagers_error(traced.target, values, name, dtype):
                _fail_before(copy, message)
                return


def _eagers_error(op: Any, values: dict[str, Any], name: str, dtype: torch.dtype) -> str | None:
    """Some ops refuse such a number and others wrap it, so eager is asked, on tiny tensors."""
    number, is_float = values[name], dtype.is_floating_point or dtype.is_complex
    try:
        high = (torch.finfo if is_float else torch.iinfo)(dtype).max
    except (TypeError, NotImplementedError):
        return None
    low = -high if is_float else 0
    if isinstance(number, SymInt):
        # Dynamo guards on the range of a changing int only if the op refuses some.
        outside = [n for n in (low - 1, 2 * high + 2) if abs(n) < 2**63]
        if not any(_tried(op, {**values, name: int(n)}) for n in outside):
            return None
        if guard_or_true(number >= int(low)) and guard_or_true(number <= int(high)):
            return None
        number = int(number)
    fits = low <= number <= high or (is_float and not math.isfinite(number))
    return None if fits else _tried(op, {**values, name: number})


def _tried(op: Any, values: dict[str, Any]) -> str | None:
    def tiny(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.zeros(_shrunk(value.shape), dtype=value.dtype, device="cpu")
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return 2 if isinstance(value, SymInt) else value

    if isinstance(values.get("size"), (list, tuple)):
        values = {**values, "size": _shrunk(values["size"])}
    try:
        with _torch.neutral_dispatch(), _torch.no_python_dispatcher():
            op(**{name: fx.node.map_aggregate(value, tiny) for name, value in values.items()})
    except Exception as error:
        return str(error) if _REFUSAL.search(str(error)) else None
    return None


def _shrunk(shape: Any) -> list[int]:
    """Not to one element, since filling that checks nothing."""
    return [min(n, 2) if isinstance(n, int) else 2 for n in shape]


def _fail_before(node: fx.Node, message: str) -> None:
    graph, origin = node.graph, facts(node).origin
    with graph.inserting_before(node):
        never = graph.call_function(aten.scalar_tensor.default, (False,), {"dtype": torch.bool})
        check = graph.call_function(aten._assert_async.msg, (never, message))
    note(never, spec=TensorSpec((), (), torch.bool, torch.device("cpu")), origin=origin)
    note(check, spec=None, origin=origin)
