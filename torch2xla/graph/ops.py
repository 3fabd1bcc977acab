"""Questions about one node: its op, its arguments by name, and where it came from."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.errors import user_line
from torch2xla.graph.facts import Origin, Role, body_of, facts, note
from torch2xla.graph.spec import TensorSpec, spec_of


def op_name(target: Any) -> str:
    """The key of an op in the converter table, such as "aten.add.Tensor"."""
    if isinstance(target, _torch.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if isinstance(target, _torch.OpOverload) or not callable(target):
        return str(target)
    return f"{target.__module__}.{target.__qualname__}"


def arguments(node: fx.Node) -> dict[str, Any]:
    """An aten node's arguments by their schema names, defaults included."""
    return _named(node.target, node.args, node.kwargs)


def _named(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        argument.name: args[i] if i < len(args) else kwargs.get(argument.name, argument.default)
        for i, argument in enumerate(_torch.schema_arguments(op))
    }


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    position = list(arguments(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory this node's value shares, if it is a view."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, fx.Node):
        return None
    if is_getitem(node):
        return source if isinstance(spec_of(source), tuple) and viewed(source) else None
    return source if _torch.is_view(node.target) else None


def view_root(node: fx.Node) -> fx.Node:
    while (source := viewed(node)) is not None:
        node = source
    return node


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="placeholder"))


def with_roles(graph: fx.Graph) -> fx.Graph:
    """Completes a graph by giving each input its role. Only its builder can know of weights."""
    writes = (node for node in graph.nodes if _torch.is_mutable(node.target))
    written = {view_root(node.all_input_nodes[0]) for node in writes}
    for node in placeholders(graph):
        if node in written:
            note(node, role=Role.STATE)
        elif not isinstance(spec_of(node), TensorSpec):
            note(node, role=Role.SIZE)
        elif facts(node).role is not Role.WEIGHT:
            note(node, role=Role.DATA)
    return graph


def inputs_with(graph: fx.Graph, role: Role) -> list[int]:
    return [i for i, node in enumerate(placeholders(graph)) if facts(node).role is role]


def is_write(node: fx.Node) -> bool:
    return (
        node.target is torch.ops.aten.copy_.default and node.all_input_nodes[0].op == "placeholder"
    )


def outputs(graph: fx.Graph) -> list[Any]:
    """What the graph returns, flat."""
    flat: list[Any] = []
    fx.node.map_aggregate(graph.output_node().args[0], flat.append)
    return flat


def as_result(value: Any) -> Any:
    """Marks a value that stands for another node's result, and takes on that node's dtype."""
    return value


def quantized_linear(x: Any, weight: Any, zero: Any, scale: Any, bias: Any) -> Any:
    """`x @ ((weight - zero) * scale).T + bias`, of integers. The last three may be None."""


def replace_with(node: fx.Node, value: fx.Node | None) -> fx.Node:
    """Makes `node` pass on `value`. It keeps its spec, since eager's strides must survive."""
    node.target, node.args, node.kwargs = as_result, (value,), {}
    return node


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def draws_numbers(node: fx.Node) -> bool:
    """Whether the node, or the control-flow body that it holds, is random."""
    if (body := body_of(node)) is not None:
        return any(map(draws_numbers, body.nodes))
    return is_draw(node.target, node.args, node.kwargs)


def is_draw(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    # Attention and dropout are tagged as random whatever their arguments.
    named = _named(op, args, kwargs)
    return named.get("dropout_p") != 0 and named.get("train", named.get("training")) is not False


def shares_a_seed(node: fx.Node) -> bool:
    """Whether this is either half of an attention whose backward redraws the dropout mask."""
    return isinstance(node.target, _torch.OpOverload) and bool(arguments(node).get("dropout_p"))


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes, and all that they are computed from."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def origin_of(node: fx.Node) -> Origin:
    """For a message about the op that the node is now."""
    return facts(node).origin._replace(op=op_name(node.target))


def where(node: fx.Node) -> str | None:
    return user_line(facts(node).origin.stack_trace)
