"""Matrix products, with weights of every type read as they are stored."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from jax import Array
from torch import fx

from torch2xla.converters import Context
from torch2xla.graph.editing import Inserter
from torch2xla.graph.ops import arguments, quantized_linear, view_root
from torch2xla.graph.spec import TensorSpec, spec_of
from torch2xla.kernels.calls import Call, Extent, kernel
from torch2xla.kernels.endings import Ending, Kind, Shape, Step, follow, step_with
from torch2xla.kernels.library import Features
from torch2xla.kernels.nodes import (
    RESHAPES,
    add_result,
    are_floats,
    bring_before,
    extents_of,
    is_call,
    item,
    unfilled,
)

aten = torch.ops.aten

OPS = (
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default),
    *(aten._int_mm.default, aten._weight_int8pack_mm.default, quantized_linear),
)
# As in few_rows.h and multiply.h.
FEW_ROWS, MAX_PARTS = 4, 3
# A thinner product would leave most lanes empty, and a batch of smaller ones is mostly overhead.
MIN_SIDE, MIN_BATCHED_WORK = 8, 2**13
# A group of integers that share a scale has to be whole vectors on any processor.
_GROUP_MULTIPLE = 16


class Arithmetic(IntEnum):
    """In the order of Arithmetic in multiply.h."""

    FLOATS = 0
    BYTES = 1
    BYTE_SQUARES = 2
    BFLOAT16_SQUARES = 3


class Operand(NamedTuple):
    """A matrix or a batch of them, which lies in memory as `value`, or as its transpose."""

    value: Any
    is_turned: bool
    # Whether the sum runs down the columns of what lies in memory.
    is_transposed: bool
    is_broadcast: bool = False
    # Of the rows in memory.
    extent: Extent | None = None
    # The scales and zero points of integers.
    groups: Any = None

    def add_to(self, call: Call, arithmetic: Arithmetic, depth: int) -> None:
        x = self.value[:1] if self.is_broadcast else self.value
        x = x.reshape(-1, depth) if self.groups else x.mT if self.is_turned else x
        call.add_matrix(x, self.extent, as_words=bool(arithmetic), groups=self.groups)
        call.add(self.is_transposed)


@kernel
def matrix_product(
    ctx: Context,
    left: Operand,
    depth: int,
    arithmetic: Arithmetic,
    *parts: tuple[Operand, Ending],
    after: Array | None = None,
) -> list[Array]:
    call = Call("matrix_product", depth * sum(math.prod(ending.shape) for _, ending in parts))
    left.add_to(call, arithmetic, depth)
    call.add(arithmetic, len(left.value) if left.value.ndim == 3 else 1, len(parts))
    for right, ending in parts:
        right.add_to(call, arithmetic, depth)
        ending.add_to(call, None if left.is_transposed else left.extent)
    call.wait_for(after)
    return [ending.result(y) for (_, ending), y in zip(parts, call.run(), strict=True)]


@kernel
def nibble_product(
    ctx: Context, x: Array, rows: Extent, packed: Array, group: int, factors: Array, ending: Ending
) -> list[Array]:
    call = Call("nibble_product", x.size * len(packed))
    call.add_matrix(x, rows)
    call.inputs.append(packed)
    call.add_input(factors)
    call.add(group, x.shape[1], len(packed))
    ending.add_to(call, rows)
    return [ending.result(*call.run())]


def choose_nibbles(node: fx.Node, features: Features) -> None:
    x, packed, group, factors = arguments(node).values()
    # torch packs for the vectors of the kernels that it has chosen.
    lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability())
    if lanes == features.lanes and are_floats(node) and spec_of(node).shape[1] % (4 * lanes) == 0:
        ending, chain = follow(node, node, [])
        args = x, extents_of(node).get(0), packed, group, factors, ending
        add_result(Inserter(node)(nibble_product, *args, spec=()), chain)


def choose(node: fx.Node, features: Features, previous: fx.Node | None) -> fx.Node | None:
    """Gives the kernel that now serves the node. That may be the `previous` product's."""
    spec: TensorSpec = spec_of(node)
    if not spec.numel or not (found := _operands(node)):
        return None
    left, right, first = found
    (rows, columns), depth = spec.shape[-2:], spec_of(left.value).shape[-1]
    is_thin = (
        depth < MIN_SIDE or (columns if right.is_transposed else max(rows, columns)) < MIN_SIDE
    )
    if is_thin or (spec.ndim == 3 and rows * columns * depth < MIN_BATCHED_WORK):
        return None
    if (arithmetic := _arithmetic(node, left, right, features)) is None:
        return None
    if spec.ndim == 2:
        left, right = _with_extents(node, left, right)
    shared = left, depth, arithmetic
    if previous and _may_join(previous, shared, right) and bring_before((right, first), previous):
        ending, chain = follow(node, previous, first)
        previous.args = (*previous.args, (right, ending))
    else:
        ending, chain = follow(node, node, first)
        order = {"after": item(previous, 0)} if previous and _follows(previous, left, right) else {}
        previous = Inserter(node)(matrix_product, *shared, (right, ending), spec=(), **order)
    add_result(previous, chain)
    return previous


def _operands(node: fx.Node) -> tuple[Operand, Operand, list[Step]] | None:
    """With the steps that are part of the op."""
    bias: Any
    args: Any = node.args
    if node.target is aten._weight_int8pack_mm.default:
        right, scale = (
            Operand(args[1], False, False),
            Step(Kind.MULTIPLY, Shape.PER_COLUMN, args[2]),
        )
        return (_operand(args[0], True), right, [scale]) if are_floats(args[0], args[2]) else None
    if node.target is quantized_linear:
        x, weight, zero, scales, bias = args
        right = Operand(weight, False, False, groups=scales and (scales, zero))
        stored = spec_of(weight)
        is_even = not scales or stored.numel // spec_of(scales).numel % _GROUP_MULTIPLE == 0
        is_known = stored.dtype == torch.int8 and is_even and are_floats(x)
    else:
        named = arguments(node)
        bias, (x, other) = args[0] if len(args) == 3 else None, args[-2:]
        right, dtypes = _operand(other, False), {spec_of(x).dtype, spec_of(other).dtype}
        is_known = are_floats(x, other) or dtypes == {torch.int8}
        is_known &= named.get("alpha", 1) == 1 == named.get("beta", 1)
        is_known &= (dtypes == {torch.int8}) == (node.target is aten._int_mm.default)
    first: Any = [step_with(Kind.ADD, bias, spec_of(node).shape)] if bias else []
    return (_operand(x, True), right, first) if is_known and all(first) else None


def _operand(node: Any, is_left: bool) -> Operand:
    """Laid out as in eager, so that a weight, or the view of a result, needs no copy."""
    spec = spec_of(unfilled(node, range(3))[0])
    order = [dim for dim in spec.dim_order if dim >= spec.ndim - 2]
    is_turned = not is_left if 1 in spec.shape[-2:] else order[0] > order[1]
    is_broadcast = spec.ndim == 3 and spec.stride[0] == 0
    return Operand(node, is_turned, is_turned == is_left, is_broadcast)


def _with_extents(node: fx.Node, left: Operand, right: Operand) -> tuple[Operand, Operand]:
    """A kernel can skip whole rows in memory: those of the result, or the terms of the sum."""
    if not left.is_transposed:
        return left._replace(extent=extents_of(node).get(0)), right
    (a, terms), (b, _) = unfilled(left.value, [1]), unfilled(right.value, [0])
    if not (terms and right.is_transposed):
        return left, right
    return left._replace(value=a, extent=terms[1]), right._replace(value=b, extent=terms[1])


def _arithmetic(
    node: fx.Node, left: Operand, right: Operand, features: Features
) -> Arithmetic | None:
    spec, x = spec_of(node), spec_of(left.value)
    is_by_rows = not (left.is_transposed or right.is_transposed)
    row_bytes = x.shape[-1] * x.dtype.itemsize
    is_in_squares = is_by_rows and row_bytes % 64 == 0 and spec.shape[-1] % 16 == 0
    has_squares = features.has_matrix_units and is_in_squares
    if x.dtype == torch.int8:
        if has_squares:
            return Arithmetic.BYTE_SQUARES
        is_in_words = features.has_byte_products and is_by_rows and row_bytes % 4 == 0
        return Arithmetic.BYTES if is_in_words else None
    is_bfloat16 = x.dtype == spec_of(right.value).dtype == torch.bfloat16
    is_many = spec.shape[-2] > FEW_ROWS
    return (
        Arithmetic.BFLOAT16_SQUARES
        if is_bfloat16 and has_squares and is_many
        else Arithmetic.FLOATS
    )


def _follows(call: fx.Node, left: Operand, right: Operand) -> bool:
    """Whether these make a weight's gradient, and the call made the input's from the same one."""
    earlier: Any = call.args[0]
    sources = [view_root(unfilled(x.value, range(3))[0]) for x in (earlier, left, right)]
    return left.is_transposed and right.is_transposed and sources[0] in sources[1:]


def _may_join(call: fx.Node, shared: tuple[Any, ...], right: Operand) -> bool:
    """Products that share their rows pack them once."""

    def meaning(left: Operand, *rest: Any) -> Any:
        source = left.value
        while is_call(source, *RESHAPES):
            source = source.args[0]
        return source, spec_of(left.value).shape, left[1:], rest

    args: Any = call.args
    left, parts = args[0], args[3:]
    is_by_rows = not any(x.is_transposed for x in (left, right, parts[0][0]))
    return is_by_rows and len(parts) < MAX_PARTS and meaning(*args[:3]) == meaning(*shared)
