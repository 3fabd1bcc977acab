"""Reads and edits a specialised graph, for the code that picks kernels."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from torch2xla.converters import TABLE
from torch2xla.graph import padded_ops
from torch2xla.graph.editing import Inserter
from torch2xla.graph.facts import note
from torch2xla.graph.ops import is_getitem, op_name, viewed
from torch2xla.graph.spec import TensorSpec, spec_of
from torch2xla.kernels.calls import Extent

aten = torch.ops.aten

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Each keeps the order of the entries.
RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.clone.default),
    padded_ops.reshaped,
)


def is_call(node: Any, *ops: Any) -> bool:
    """Whether it is a call of one of these ops, with its usual meaning."""
    is_one = isinstance(node, fx.Node) and node.target in ops
    return is_one and op_name(node.target) not in TABLE.custom


def are_floats(*nodes: Any) -> bool:
    """Whether each is a tensor, with some entries, of a float type that the kernels have."""
    specs = [spec_of(node) if isinstance(node, fx.Node) else None for node in nodes]
    return all(isinstance(s, TensorSpec) and s.dtype in FLOATS and s.numel for s in specs)


def extents_of(node: fx.Node) -> dict[int, Extent]:
    """The padded dimensions that the padding pass has told this node of."""
    told: Any = node.kwargs.get(padded_ops.REAL, ())
    return {dim: Extent(padded, real) for dim, padded, real in told}


def unfilled(node: Any, dims: Collection[int], neutral: Any = 0) -> tuple[Any, dict[int, Extent]]:
    """The value before its junk was filled along `dims`, for a kernel that never reads that junk.

    A `neutral` of None takes any fill.
    """
    found: dict[int, Extent] = {}
    while is_call(node, padded_ops.filled) and neutral in (None, node.args[1]):
        if not set(extents := extents_of(node)) <= set(dims):
            break
        node, found = node.args[0], found | extents
    return node, found


def item(node: fx.Node, index: int) -> fx.Node | None:
    """The one node that takes this result of an op."""
    found = [user for user in node.users if is_getitem(user) and user.args[1] == index]
    return found[0] if len(found) == 1 else None


def bring_before(value: Any, anchor: fx.Node) -> bool:
    """Whether all nodes in `value` come before the anchor, once views have been moved there."""
    nodes: list[fx.Node] = []
    fx.node.map_arg(value, nodes.append)
    for node in nodes:
        if node < anchor:
            continue
        is_view = viewed(node) is not None or is_call(node, padded_ops.reshaped)
        if not (is_view and bring_before(node.all_input_nodes, anchor)):
            return False
        anchor.prepend(node)
    return True


def add_result(call: fx.Node, replaced: Sequence[fx.Node]) -> None:
    """Gives a kernel one more result, in place of a chain of nodes that ends in that value."""
    specs, last = spec_of(call), replaced[-1]
    note(call, spec=(*specs, spec_of(last)))
    result = Inserter(call)(operator.getitem, call, len(specs), spec=spec_of(last))
    call.append(result)
    last.replace_all_uses_with(result)
    for node in reversed(replaced):
        call.graph.erase_node(node)
