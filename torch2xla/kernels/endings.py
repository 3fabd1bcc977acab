"""The elementwise ops after a kernel that it does itself, while its sums are in the cache."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from torch2xla.converters.dtypes import jax_dtype, widen
from torch2xla.graph.ops import arguments
from torch2xla.graph.spec import spec_of
from torch2xla.kernels.calls import TYPES, Call, Extent
from torch2xla.kernels.nodes import FLOATS, RESHAPES, are_floats, bring_before, is_call, item

aten = torch.ops.aten

# The library has room for twice as many, since a batch norm becomes two.
MAX_STEPS = 8


class Kind(IntEnum):
    """In the order of Kind in ending.h."""

    ADD = 0
    MULTIPLY = 1
    CLAMP = 2
    GELU = 3
    GELU_TANH = 4
    SILU = 5
    TO_BFLOAT16 = 6
    TO_FLOAT16 = 7
    FROM_INTEGERS = 8
    BATCH_NORM = 9


class Shape(IntEnum):
    """What a step's operand has an entry for."""

    NUMBERS = 0
    PER_COLUMN = 1
    PER_ROW = 2
    PER_ENTRY = 3


class Step(NamedTuple):
    kind: Kind
    shape: Shape = Shape.NUMBERS
    operand: Any = (0.0, 0.0)


_ROUNDINGS = {torch.bfloat16: [Step(Kind.TO_BFLOAT16)], torch.float16: [Step(Kind.TO_FLOAT16)]}
_ARITHMETIC: dict[Any, Kind] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), Kind.ADD),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), Kind.MULTIPLY),
}


class Ending(NamedTuple):
    """A kernel's result is a matrix. Its columns are dimension `axis` of a tensor of this shape."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    steps: Any = ()
    axis: int = -1

    def add_to(self, call: Call, rows: Extent | None = None) -> None:
        width, dtype = self.shape[self.axis], jax_dtype(self.dtype)
        count = math.prod(self.shape) // width
        call.add_extent(rows or Extent.whole(count))
        call.add(width, 0 if dtype == np.int32 else TYPES.index(dtype))
        call.add_output((count, width), dtype)
        steps = [part for step in self.steps for part in _in_parts(step)]
        call.add(len(steps))
        for kind, shape, operand in steps:
            call.add(kind, shape)
            if shape == Shape.NUMBERS:
                call.add_real(*operand)
            else:
                is_whole = shape == Shape.PER_ENTRY and operand.ndim == len(self.shape)
                call.add_input(jnp.moveaxis(operand, self.axis, -1) if is_whole else operand)

    def result(self, matrix: Array) -> Array:
        others = list(self.shape)
        width = others.pop(self.axis)
        return jnp.moveaxis(matrix.reshape(*others, width), -1, self.axis)


def _in_parts(step: Step) -> list[Step]:
    if step.kind != Kind.BATCH_NORM:
        return [step]
    weight, bias, mean, variance, eps = step.operand
    scale = lax.rsqrt(widen(variance) + eps) * (1 if weight is None else widen(weight))
    shift = (0 if bias is None else widen(bias)) - widen(mean) * scale
    return [Step(Kind.MULTIPLY, Shape.PER_COLUMN, scale), Step(Kind.ADD, Shape.PER_COLUMN, shift)]


def step_with(kind: Kind, operand: Any, shape: tuple[int, ...], axis: int = -1) -> Step | None:
    """A sum or product with an operand that broadcasts to `shape`, if the library can take it."""
    if isinstance(operand, int | float):
        return Step(kind, Shape.NUMBERS, (float(operand), 0.0))
    if not are_floats(operand) or not (own := spec_of(operand).shape):
        return None
    own, axis = (1,) * (len(shape) - len(own)) + own, axis % len(shape)
    if own[axis] == shape[axis] == math.prod(own):
        return Step(kind, Shape.PER_COLUMN, operand)
    is_last = axis == len(shape) - 1
    if own == shape and (is_last or spec_of(operand).ndim == len(shape)):
        return Step(kind, Shape.PER_ENTRY, operand)
    return Step(kind, Shape.PER_ROW, operand) if is_last and own == (*shape[:-1], 1) else None


def follow(
    start: fx.Node, anchor: fx.Node, first: list[Step], axis: int = -1
) -> tuple[Ending, list[fx.Node]]:
    """The ending of a kernel before `anchor` that makes `start`, and the nodes that it stands for.

    The `first` steps are part of the op itself, and so come before its rounding.
    """
    chain, steps, passed = [start], list(first), [start]
    while len((node := passed[-1]).users) == 1:
        (user,), spec = node.users, spec_of(node)
        if is_call(user, *RESHAPES):
            if axis != -1 or spec_of(user).shape[-1:] != spec.shape[-1:]:
                break
            passed.append(user)
            continue
        found, made = _steps_of(user, node, axis)
        added = [*_ROUNDINGS.get(spec.dtype, []), *(found or [])]
        if found is None or len(steps + added) > MAX_STEPS or not bring_before(added, anchor):
            break
        steps += added
        chain = [*passed, *made]
        passed = list(chain)
    last = spec_of(chain[-1])
    return Ending(last.shape, last.dtype, steps, axis), chain


def _steps_of(user: fx.Node, node: fx.Node, axis: int) -> tuple[list[Step] | None, list[fx.Node]]:
    """What `user` does to `node`, or None, and the nodes that give its result."""
    spec = spec_of(node)
    if is_call(user, aten._native_batch_norm_legit_no_training.default):
        x, *vectors, _, eps = arguments(user).values()
        result = item(user, 0)
        is_plain = x is node and are_floats(x, *filter(None, vectors)) and isinstance(eps, float)
        if result and len(user.users) == 1 and is_plain and axis % spec.ndim == 1:
            return [Step(Kind.BATCH_NORM, Shape.PER_COLUMN, (*vectors, eps))], [user, result]
        return None, []
    if not are_floats(user) or spec_of(user).shape != spec.shape:
        return None, []
    if is_call(user, aten._to_copy.default):
        return [] if spec.dtype in FLOATS else [Step(Kind.FROM_INTEGERS)], [user]
    step = _step_of(user, node, axis) if spec_of(user).dtype == spec.dtype else None
    return step and [step], [user]


def _step_of(user: fx.Node, node: fx.Node, axis: int) -> Step | None:
    spec = spec_of(node)
    if is_call(user, *_ARITHMETIC) and arguments(user).get("alpha", 1) == 1:
        other: Any = user.args[1] if user.args[0] is node else user.args[0]
        if isinstance(other, fx.Node) and getattr(spec_of(other), "dtype", None) != spec.dtype:
            return None
        return step_with(_ARITHMETIC[user.target], other, spec.shape, axis)
    if is_call(user, aten.relu.default):
        return Step(Kind.CLAMP, operand=(0.0, math.inf))
    if is_call(user, aten.hardtanh.default) and user.all_input_nodes == [node]:
        _, low, high = arguments(user).values()
        return Step(Kind.CLAMP, operand=(float(low), float(high))) if low <= high else None
    if is_call(user, aten.gelu.default):
        return Step(Kind.GELU_TANH if arguments(user)["approximate"] == "tanh" else Kind.GELU)
    return Step(Kind.SILU) if is_call(user, aten.silu.default) else None
