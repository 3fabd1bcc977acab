"""Finds inputs that share memory.

A functional graph is right only for the overlaps that it was traced with, and Dynamo has no guard
on them.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch2xla._compat import _torch
from torch2xla.errors import UnsupportedError, explain, user_line
from torch2xla.graph.spec import describe


class OverlapError(UnsupportedError):
    """Raised before the graph runs, so nothing has been written."""


def shares_memory(inputs: Sequence[Any]) -> bool:
    return next(_storages_that_meet(inputs), None) is not None


def refuse_overlaps(inputs: Sequence[Any], written: Container[int]) -> None:
    for i, j in _storages_that_meet(inputs):
        if (i in written or j in written) and _elements_meet(inputs[i], inputs[j]):
            cause = "This call writes to an input that overlaps another, unlike the first."
            raise OverlapError(explain(cause, user_line(), "For XLA, pass a .clone()."))


def while_overlapping_alike(
    run: Callable[..., Any], module: fx.GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    """For a Dynamo graph whose trace has the places of the overlapping inputs built in."""
    traced = [describe(n.meta["example_value"]) for n in module.graph.find_nodes(op="placeholder")]
    sharing = sorted({i for pair in _storages_that_meet(examples) for i in pair})
    fixed = [i for i in sharing if isinstance(traced[i].offset, int)]

    def places(inputs: Sequence[Any]) -> tuple[list[int], list[Any]]:
        storages = [_torch.storage_id(inputs[i]) for i in sharing]
        spans = [(inputs[i].storage_offset(), inputs[i].untyped_storage().nbytes()) for i in fixed]
        return list(map(storages.index, storages)), spans

    expected = places(examples)

    def checked(*inputs: Any) -> Any:
        if places(inputs) != expected:
            cause = "This call writes to inputs that do not overlap as the first call's did."
            raise OverlapError(explain(cause, user_line(), "For XLA, pass a .clone() each time."))
        return run(*inputs)

    return checked


def _storages_that_meet(inputs: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """By address, since NumPy and DLPack can put two storages over one piece of memory."""
    spans = sorted(
        (start := _torch.storage_address(x), start + x.untyped_storage().nbytes(), i)
        for i, x in enumerate(inputs)
        if type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_meta
    )
    reached = 0
    for position, (start, end, i) in enumerate(spans):
        if start < reached:
            yield from ((j, i) for _, earlier_end, j in spans[:position] if start < earlier_end)
        reached = max(reached, end)


def _elements_meet(a: Tensor, b: Tensor) -> bool:
    if not (a.numel() and b.numel()):
        return False
    if _torch.storage_id(a) == _torch.storage_id(b) and a.dtype == b.dtype:
        return _torch.may_overlap(a, b)
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    return a_start < b_end and b_start < a_end


def _extent(x: Tensor) -> tuple[int, int]:
    start = _torch.storage_address(x) + int(x.storage_offset()) * x.itemsize
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return start, start + (last + 1) * x.itemsize
