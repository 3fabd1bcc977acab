"""Finds the attention masks that depend on no input and are the lower triangle.

transformers builds one whenever it is traced with no cache. A kernel that is told that attention is
causal reads no mask, and skips half of the scores. No square is computed here: a mask is followed
as its two *sides*, the value on and below the diagonal and the value above it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from torch2xla._compat import _torch
from torch2xla.compiler.passes.rewrites import ATTENTION, IsCall
from torch2xla.graph.ops import arguments, as_result, is_random, set_argument
from torch2xla.graph.spec import TensorSpec, spec_of

aten = torch.ops.aten

_SAME = (
    *(aten.expand.default, aten.alias.default, aten.clone.default, as_result),
    *(aten.unsqueeze.default, aten.view.default, aten._unsafe_view.default),
)
_SELECTING = (
    *(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_not.default),
    *(aten.logical_and.default, aten.logical_or.default, aten.logical_not.default),
    *(aten.where.self, aten.masked_fill.Scalar, aten._to_copy.default),
)
_FILLS = (aten.ones.default, aten.zeros.default, aten.full.default)
# Which operand has to count the keys, for the diagonal to fall on the lower side.
_KEYS_AT = {aten.le.Tensor: 0, aten.gt.Tensor: 0, aten.ge.Tensor: 1, aten.lt.Tensor: 1}


class _Unknown(Exception):
    pass


def find_causal_masks(graph: fx.Graph, is_call: IsCall) -> None:
    """In a specialised graph. The mask's own nodes stay, with their checks."""
    masks = cache(lambda length: _Masks(length, is_call))
    for node in graph.nodes:
        if not is_call(node, *ATTENTION, *ATTENTION.values()):
            continue
        named = arguments(node)
        name = "attn_mask" if "attn_mask" in named else "attn_bias"
        queries, keys = (spec_of(named[operand]).shape[2] for operand in ("query", "key"))
        if (
            named.get(name) is not None
            and queries == keys > 1
            and masks(keys).is_causal(named[name])
        ):
            set_argument(node, name, None)
            set_argument(node, "is_causal", True)


class _Masks:
    def __init__(self, length: int, is_call: IsCall) -> None:
        self._length, self._is_call = length, is_call
        self._sides, self._value = cache(self._find_sides), cache(self._compute)

    def is_causal(self, mask: fx.Node) -> bool:
        try:
            with _torch.neutral_dispatch():
                sides = self._sides(mask)
                return sides.is_floating_point() and sides.tolist() == [0, -torch.inf]
        # A bad index is for the program to report.
        except (_Unknown, IndexError, RuntimeError):
            return False

    def _is_square(self, node: fx.Node) -> bool:
        spec = spec_of(node)
        return isinstance(spec, TensorSpec) and spec.shape[-2:] == (self._length, self._length)

    def _find_sides(self, node: fx.Node) -> Tensor:
        is_call, source = self._is_call, next(iter(node.all_input_nodes), node)
        if not self._is_square(node):
            values = self._value(node).flatten()
            if not len(values) or not (values == values[0]).all():
                raise _Unknown
            return values[0].repeat(2)
        if is_call(node, *_SAME):
            return self._sides(source).to(spec_of(node).dtype)
        if is_call(node, *_FILLS):
            return _on_cpu(node, self._value, ([2], *node.args[1:]))
        if is_call(node, aten.tril.default, aten.triu.default):
            hidden = node.target is aten.triu.default
            if arguments(node)["diagonal"] == hidden:
                zeroed = torch.tensor([hidden, not hidden], device="cpu")
                return self._sides(source).masked_fill(zeroed, 0)
        elif is_call(node, *_KEYS_AT):
            return self._compared(node)
        elif is_call(node, *_SELECTING, aten.eq.Tensor):
            result = _on_cpu(node, self._sides)
            # An operand with no dimensions has one here, which may change the promotion.
            is_alike = len({spec_of(x).dtype for x in node.all_input_nodes}) == 1
            if result.dtype == spec_of(node).dtype and (
                is_alike or not is_call(node, aten.eq.Tensor)
            ):
                return result
        raise _Unknown

    def _compared(self, node: Any) -> Tensor:
        at = _KEYS_AT[node.target]
        keys, rows = self._value(node.args[at]), self._value(node.args[1 - at])
        positions = torch.arange(self._length, device="cpu")
        is_crossed = keys.shape[-2:-1] in ((), (1,)) and rows.shape[-1:] == (1,)
        if not (is_crossed and keys.dtype == rows.dtype == torch.int64):
            raise _Unknown
        if not ((keys == positions).all() and (rows == positions[:, None]).all()):
            raise _Unknown
        sees = node.target in (aten.le.Tensor, aten.ge.Tensor)
        return torch.tensor([sees, not sees], device="cpu")

    def _compute(self, node: Any) -> Tensor:
        if not isinstance(node, fx.Node) or not self._is_call(node, node.target):
            raise _Unknown
        is_aten = getattr(node.target, "namespace", None) == "aten" or node.target is as_result
        spec = spec_of(node)
        if not is_aten or is_random(node) or not isinstance(spec, TensorSpec):
            raise _Unknown
        if self._is_square(node):
            raise _Unknown
        return _on_cpu(node, self._value).to(spec.dtype)


def _on_cpu(node: Any, value: Callable[[fx.Node], Tensor], args: Any = None) -> Tensor:
    args, kwargs = fx.node.map_arg((args or node.args, node.kwargs), value)
    return node.target(*args, **{**kwargs, **({"device": "cpu"} if "device" in kwargs else {})})
