"""What is known of each node's value, as plain data that holds no tensor and pickles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx

from torch2xla.graph.facts import facts

# A sympy expression in a captured graph. In a specialised one, an int or a JAX symbolic size.
Size = Any

NUMBER_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@dataclass(frozen=True, slots=True)
class TensorSpec:
    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    offset: Size = 0
    layout: torch.layout = torch.strided

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def dim_order(self) -> tuple[int, ...]:
        """Dimensions from outermost to innermost in memory. Needs concrete strides."""
        # Broadcast and size-one dimensions say nothing of the order, so they keep their places.
        placed = [d for d in range(self.ndim) if self.shape[d] > 1 and self.stride[d] != 0]
        by_stride = iter(sorted(placed, key=lambda d: -self.stride[d]))
        return tuple(next(by_stride) if d in placed else d for d in range(self.ndim))

    @property
    def is_contiguous(self) -> bool:
        strides = zip(self.shape, self.stride, dense_strides(self.shape), strict=True)
        return all(size == 1 or actual == dense for size, actual, dense in strides)

    def reshaped(self, shape: Sequence[Size]) -> TensorSpec:
        """A contiguous tensor of the same dtype and device."""
        return replace(self, shape=tuple(shape), stride=dense_strides(shape), offset=0)

    def empty(self, device: torch.device | str | None = None) -> torch.Tensor:
        return torch.empty_strided(
            self.shape, self.stride, dtype=self.dtype, device=device or self.device
        )


@dataclass(frozen=True, slots=True)
class ScalarSpec:
    """A Python number that is known only when the graph is called."""

    kind: type
    expr: sympy.Basic


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = step * (1 if isinstance(shape[dim], int) and shape[dim] == 0 else shape[dim])
    return tuple(strides)


def describe(value: Any) -> Any:
    """The spec of a real or fake value: a TensorSpec, a ScalarSpec, a tuple, or the constant."""
    if isinstance(value, torch.Tensor):
        shape = tuple(map(_size, value.shape))
        if value.layout != torch.strided:
            return TensorSpec(shape, (0,) * len(shape), value.dtype, value.device, 0, value.layout)
        stride = tuple(map(_size, value.stride()))
        return TensorSpec(shape, stride, value.dtype, value.device, _size(value.storage_offset()))
    if type(value) in NUMBER_TYPES:
        return ScalarSpec(NUMBER_TYPES[type(value)], value.node.expr)
    if isinstance(value, (list, tuple)):
        return tuple(map(describe, value))
    return value if isinstance(value, (int, float, complex)) else None


def _size(size: int | torch.SymInt) -> Size:
    if isinstance(size, int):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_number else expr


def spec_of(node: fx.Node) -> Any:
    return facts(node).spec


def tensor_specs(spec: Any) -> Iterator[TensorSpec]:
    if isinstance(spec, TensorSpec):
        yield spec
    elif isinstance(spec, (list, tuple)):
        for item in spec:
            yield from tensor_specs(item)


def map_specs(fn: Callable[[TensorSpec], Any], value: Any) -> Any:
    """Applies fn to each TensorSpec in nested lists, tuples and dicts."""
    return fx.node.map_aggregate(value, lambda v: fn(v) if isinstance(v, TensorSpec) else v)
