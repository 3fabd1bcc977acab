"""Finds the products whose weight is stored as integers, and is turned into floats on each call."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from torch2xla.compiler.passes.rewrites import IsCall
from torch2xla.graph.ops import quantized_linear
from torch2xla.graph.padded_ops import REAL
from torch2xla.graph.spec import spec_of

aten = torch.ops.aten

INTEGER_WEIGHTS = (torch.int8, torch.uint8)


def join_dequantizing(graph: fx.Graph, is_call: IsCall) -> None:
    """Hands a product the integers themselves. Needs a specialised graph."""
    for node in graph.nodes:
        if is_call(node, aten.mm.default, aten.addmm.default) and node.kwargs.keys() <= {REAL}:
            *bias, x, operand = node.args
            if spec_of(x).dtype.itemsize <= 4 and (stored := _as_stored(operand, is_call)):
                node.target, node.args = quantized_linear, (x, *stored, next(iter(bias), None))


def _as_stored(operand: Any, is_call: IsCall) -> tuple[Any, Any, Any] | None:
    """The integers, zero points and scales of `((q.to(dtype) - zero) * scale).view(-1, k).t()`."""
    dtype, (depth, count) = spec_of(operand).dtype, spec_of(operand).shape

    def integers(node: Any) -> Any:
        is_cast = is_call(node, aten._to_copy.default) and spec_of(node).dtype == dtype
        return node.args[0] if is_cast and spec_of(node.args[0]).dtype in INTEGER_WEIGHTS else None

    def without(op: Any, node: Any) -> tuple[Any, Any]:
        """Its operands, if it is this op with one number for each group of a row."""
        if is_call(node, op) and not node.kwargs and all(isinstance(x, fx.Node) for x in node.args):
            whole, each = map(spec_of, node.args)
            in_groups = whole.ndim in (2, 3) and whole.shape[0] == count
            if in_groups and each.shape == (*whole.shape[:-1], 1) and each.dtype == whole.dtype:
                return node.args
        return node, None

    if not dtype.is_floating_point or not depth * count:
        return None
    if is_call(source := integers(operand), aten.t.default):
        return source.args[0], None, None
    if not is_call(operand, aten.t.default):
        return None
    node = operand.args[0]
    node = node.args[0] if is_call(node, aten.view.default) else node
    node, scale = without(aten.mul.Tensor, node)
    node, zero = without(aten.sub.Tensor, node) if scale else (node, None)
    return (source, zero, scale) if (source := integers(node)) else None
