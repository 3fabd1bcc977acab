"""Symbolic sizes: where a graph defines each symbol, and what an expression comes to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch

from torch2xla._compat import _torch
from torch2xla.graph.spec import ScalarSpec, TensorSpec, tensor_specs

Bindings = Mapping[sympy.Basic, Any]


def evaluate(expr: Any, bindings: Bindings, rules: type = _torch.NumberRules) -> Any:
    if not isinstance(expr, sympy.Basic):
        return expr
    if expr in bindings:
        return bindings[expr]
    return _torch.evaluate_expression(expr, bindings, rules)


class Sizes:
    """What expressions come to under one set of bindings. Each is worked out once."""

    def __init__(self, bindings: Bindings, rules: type = _torch.NumberRules) -> None:
        self._bindings, self._rules, self._known = bindings, rules, dict(bindings)

    def __call__(self, expr: Any) -> Any:
        if not isinstance(expr, sympy.Basic):
            return expr
        if expr not in self._known:
            self._known[expr] = evaluate(expr, self._bindings, self._rules)
        return self._known[expr]

    def knows(self, expr: Any) -> bool:
        return all(symbol in self._bindings for symbol in free_symbols([expr]))

    def of(self, spec: Any) -> Any:
        """The spec with concrete sizes. An offset that is not known becomes None."""
        if isinstance(spec, tuple):
            return tuple(map(self.of, spec))
        if not self._bindings or not isinstance(spec, TensorSpec):
            return spec
        shape, stride = tuple(map(self, spec.shape)), tuple(map(self, spec.stride))
        offset = self(spec.offset) if self.knows(spec.offset) else None
        return replace(spec, shape=shape, stride=stride, offset=offset)


def free_symbols(values: Iterable[Any]) -> set[sympy.Symbol]:
    return {s for value in values if isinstance(value, sympy.Basic) for s in value.free_symbols}


def layout_symbols(spec: Any) -> set[sympy.Symbol]:
    """The symbols in the sizes and strides of the tensors in `spec`."""
    return free_symbols(size for t in tensor_specs(spec) for size in (*t.shape, *t.stride))


def symbols_of(spec: Any) -> set[sympy.Symbol]:
    if isinstance(spec, ScalarSpec):
        return free_symbols([spec.expr])
    if isinstance(spec, tuple):
        return set().union(*map(symbols_of, spec))
    return layout_symbols(spec)


def readings(spec: Any) -> Iterator[tuple[sympy.Symbol, Any, tuple[int, ...]]]:
    """Each symbol that a value of this spec reveals, as `read(value, *args)`."""
    found: list[tuple[Any, Any, tuple[int, ...]]] = []
    if isinstance(spec, ScalarSpec):
        # A data-dependent bool is spelled `Eq(u0, 1)`.
        is_flag = isinstance(spec.expr, sympy.Eq) and spec.expr.rhs == 1
        found = [(spec.expr.lhs, int, ())] if is_flag else [(spec.expr, spec.kind, ())]
    elif isinstance(spec, TensorSpec):
        found += [(size, torch.Tensor.size, (d,)) for d, size in enumerate(spec.shape)]
        found += [(step, torch.Tensor.stride, (d,)) for d, step in enumerate(spec.stride)]
        found += [(spec.offset, torch.Tensor.storage_offset, ())]
    return (reading for reading in found if isinstance(reading[0], sympy.Symbol))


def bind(specs: Iterable[Any], values: Iterable[Any]) -> dict[sympy.Basic, Any]:
    """The symbols' values in a call with these arguments."""
    return {
        symbol: read(value, *args)
        for spec, value in zip(specs, values, strict=True)
        for symbol, read, args in readings(spec)
    }


class Formula:
    """An expression as a function of its symbols, for use as a node's target."""

    def __init__(self, spec: ScalarSpec) -> None:
        self.spec = spec
        self.symbols = sorted(symbols_of(spec), key=str)
        self.__name__ = self.__qualname__ = "formula"

    def __call__(self, *values: Any) -> Any:
        bindings = dict(zip(self.symbols, values, strict=True))
        return self.spec.kind(evaluate(self.spec.expr, bindings))
