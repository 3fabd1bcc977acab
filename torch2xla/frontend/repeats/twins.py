"""Whether two modules are the same in all but their tensors' values and some plain attributes."""

from __future__ import annotations

from collections import OrderedDict
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torch2xla.graph.spec import describe

CONSTANTS = (bool, int, float, complex, str, bytes, type(None), torch.device)

_HEAP_TYPE = 1 << 9
_PARTS = {
    FunctionType: ("__defaults__", "__kwdefaults__", "__closure__", "__dict__"),
    MethodType: ("__func__", "__self__"),
    CellType: ("cell_contents",),
    partial: ("func", "args", "keywords", "__dict__"),
}


class Twins:
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        # By id, the objects that each has to itself.
        self.firsts: dict[int, Any] = {}
        self.seconds: dict[int, Any] = {}
        # The names of the plain attributes that differ, such as a layer's index.
        self.differences: set[str] = set()
        self._forth: dict[int, int] = {}
        self._back: dict[int, int] = {}
        try:
            self.are_alike = self._alike(first, second)
        except (ValueError, RecursionError):  # an empty cell, or a long chain of objects
            self.are_alike = False

    def _alike(self, a: Any, b: Any) -> bool:
        kind = type(a)
        if kind is not type(b):
            return False
        if kind in CONSTANTS:
            return a is b or are_equal(a, b)
        if kind in (tuple, torch.Size, MethodType):  # their identity means nothing
            return a is b or self._have_alike_parts(a, b)
        if id(a) in self._forth or id(b) in self._back:
            return self._forth.get(id(a)) == id(b)
        self._forth[id(a)], self._back[id(b)] = id(b), id(a)
        if a is b:
            return True
        self.firsts[id(a)], self.seconds[id(b)] = a, b
        return self._have_alike_parts(a, b)

    def _have_alike_parts(self, a: Any, b: Any) -> bool:
        kind = type(a)
        if kind in (dict, OrderedDict):
            return len(a) == len(b) and (not a or self._alike_items(a, b))
        if kind in (list, tuple, torch.Size, set, frozenset):
            return len(a) == len(b) and all(map(self._alike, a, b))
        if kind is FunctionType and (
            a.__code__ is not b.__code__ or a.__globals__ is not b.__globals__
        ):
            return False
        if kind in _PARTS:
            return all(self._alike(getattr(a, name), getattr(b, name)) for name in _PARTS[kind])
        if isinstance(a, Tensor):
            return _tensor_facts(a) == _tensor_facts(b) and self._alike(vars(a), vars(b))
        if not _is_only_its_dict(kind):
            return False
        if isinstance(a, nn.Module):
            return self._alike_modules(vars(a), vars(b))
        return self._alike(vars(a), vars(b))

    def _alike_items(self, a: dict[Any, Any], b: dict[Any, Any]) -> bool:
        return all(map(self._alike, a, b)) and all(map(self._alike, a.values(), b.values()))

    def _alike_modules(self, a: dict[str, Any], b: dict[str, Any]) -> bool:
        self.firsts[id(a)], self.seconds[id(b)] = a, b
        if a.keys() != b.keys():
            return False
        for name, value in a.items():
            if not self._alike(value, b[name]):
                if type(value) not in CONSTANTS or type(value) is not type(b[name]):
                    return False
                self.differences.add(name)
        return True


def are_equal(a: Any, b: Any) -> bool:
    """For constants. Python's own == takes 1 for True, and 0.0 for -0.0."""
    return type(a) is type(b) and repr(a) == repr(b)


def _tensor_facts(tensor: Tensor) -> Any:
    if tensor.is_nested or nn.parameter.is_lazy(tensor):
        return id(tensor)
    flags = tensor.requires_grad, tensor.is_leaf, tensor.is_conj(), tensor.is_neg()
    return describe(tensor), flags, tensor.is_inference()


def _is_only_its_dict(kind: type) -> bool:
    """Whether instances have no state in slots or in native code."""
    return kind is not object and all(
        base.__flags__ & _HEAP_TYPE
        and not vars(base).get("__slots__")
        and "__new__" not in vars(base)
        for base in kind.__mro__[:-1]
    )
