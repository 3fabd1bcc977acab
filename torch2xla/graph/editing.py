"""Adds nodes to a captured graph, with their specs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.graph.facts import facts, note
from torch2xla.graph.spec import describe, map_specs, spec_of, tensor_specs


class Inserter:
    """Calls ops just before a node, in its name as far as messages and profiles go."""

    def __init__(self, before: fx.Node) -> None:
        self.before = before

    def __call__(self, op: Any, *args: Any, spec: Any = None, **kwargs: Any) -> fx.Node:
        """Without `spec`, the inputs must have concrete sizes and `op` must be an aten op."""
        with self.before.graph.inserting_before(self.before):
            node = self.before.graph.call_function(op, args, kwargs)
        spec = _infer(node) if spec is None else spec
        return note(node, spec=spec, origin=facts(self.before).origin)


def _infer(node: fx.Node) -> Any:
    device = next(tensor_specs([spec_of(source) for source in node.all_input_nodes])).device
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: spec_of(n).empty("meta"))
    with _torch.neutral_dispatch():
        result = node.target(*args, **kwargs)  # type: ignore[operator]
    return map_specs(lambda spec: replace(spec, device=device), describe(result))


def add_input(graph: fx.Graph, name: str, **known: Any) -> fx.Node:
    node = graph.placeholder(name)
    node.target = node.name  # which FX has made unique
    return note(node, **known)


def add_write(target: fx.Node, value: fx.Node) -> None:
    """Ends the graph, as built so far, with a write to one of its inputs."""
    note(
        target.graph.call_function(torch.ops.aten.copy_.default, (target, value)), target, role=None
    )


def copy_of(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def remove_unused(graph: fx.Graph, candidates: set[fx.Node]) -> None:
    """Other nodes stay even if unused, since they may check their input."""
    for node in reversed(graph.nodes):
        if node in candidates and not node.users:
            graph.erase_node(node)
