"""Finds what a forward graph has to keep, so that PyTorch can run the same call again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import getitem
from typing import Any

from torch import fx

from torch2xla.graph.editing import Inserter
from torch2xla.graph.facts import facts
from torch2xla.graph.ops import arguments, is_draw, is_getitem, op_name, outputs
from torch2xla.graph.spec import spec_of


def forward_draws(joint: fx.Graph) -> list[str]:
    """The names of the random ops in order, with those that partitioning will drop as unused."""
    forward = (n for n in joint.nodes if n.meta.get("partitioner_tag") != "is_backward")
    return [node.name for node in forward if is_draw(node.target, node.args, node.kwargs)]


def return_draws(forward: fx.Graph, names: Sequence[str]) -> None:
    """Adds an output for each: its value, a layer's mask or noise, or None. Most are saved."""
    nodes, end = {node.name: node for node in forward.nodes}, forward.output_node()

    def draw(node: fx.Node | None) -> fx.Node | None:
        if node is None or not isinstance(spec_of(node), tuple):
            return node
        known = next((user for user in node.users if user.args[1] == 1), None)
        return known or Inserter(node.next)(getitem, node, 1, spec=spec_of(node)[1])

    end.args = ((*outputs(forward), *(draw(nodes.get(name)) for name in names)),)


def written_inputs(forward: fx.Graph, positions: Mapping[str, int]) -> dict[int, bool]:
    """For each position, whether a result depends on the value that the input had."""
    results = outputs(forward)[: facts(forward.output_node()).first_saved]
    needed = {node for node in results if isinstance(node, fx.Node)}
    for node in reversed(forward.nodes):
        if node in needed:
            needed.update(_operands(node))
    names = {node.name for node in needed}
    return {position: name in names for name, position in positions.items()}


def _operands(node: fx.Node) -> list[Any]:
    """In training, a batch norm's result does not depend on its running statistics."""
    source: Any = node.args[0] if is_getitem(node) and node.args[1] == 0 else None
    name = op_name(source.target) if source else ""
    if name.startswith("aten.") and "batch_norm" in name and arguments(source).get("training"):
        return [x for x in source.args[:3] if isinstance(x, fx.Node)]
    return node.all_input_nodes
