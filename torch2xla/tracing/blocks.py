"""Finds the stretches of a Dynamo graph that do the same, such as the layers of a transformer.

Blocks are compared by the calls that Dynamo recorded. So a layer with another flag, a hook or an
adapter differs from its neighbours, whatever its class.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

from torch import SymInt, Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch2xla._compat._torch import aot, pytree
from torch2xla.cache.key import trace_key
from torch2xla.graph.spec import NUMBER_TYPES

# With fewer, tracing a block apart costs as much as it saves.
MIN_REPEATS = 3
MIN_CALLS = 6


@dataclass(frozen=True, eq=False)
class Block:
    # In Dynamo's graph: its calls, what they read, and those that the rest reads.
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    results: list[fx.Node]
    # The calls by themselves. Equal keys mean equal graphs.
    graph: fx.Graph
    key: str

    def run(self, args: Sequence[Any]) -> list[Any]:
        """Makes the calls one by one, each under its own line and module."""
        interpreter = fx.Interpreter(nn.Module(), garbage_collect_values=False, graph=self.graph)
        interpreter.env = dict(zip(self.inputs, args, strict=True))
        for node in self.nodes:
            interpreter.env[node] = interpreter.run_node(node)
        return [interpreter.env[node] for node in self.results]


def repeated_blocks(graph: fx.Graph) -> list[Block]:
    """The outermost calls of submodules that recur."""
    found: list[Block] = []
    pending, depth = [list(graph.nodes)], 0
    while pending:
        stretches = [part for nodes in pending for part in _submodule_calls(nodes, depth)]
        lengths = Counter(map(len, stretches))
        blocks = [
            _block(nodes) if lengths[len(nodes)] >= MIN_REPEATS else None for nodes in stretches
        ]
        counts = Counter(block.key for block in blocks if block)
        pending, depth = [], depth + 1
        for nodes, block in zip(stretches, blocks, strict=True):
            if block and counts[block.key] >= MIN_REPEATS:
                found.append(block)
            else:
                pending.append(nodes)
    return found


def _submodule_calls(nodes: Sequence[fx.Node], depth: int) -> list[list[fx.Node]]:
    def owner(node: fx.Node) -> str | None:
        stack = node.meta.get("nn_module_stack") if node.op.startswith("call") else None
        return next(itertools.islice(stack or (), depth, None), None)

    stretches = (list(part) for name, part in itertools.groupby(nodes, owner) if name)
    return [part for part in stretches if len(part) >= MIN_CALLS]


def _block(nodes: list[fx.Node]) -> Block | None:
    inside = set(nodes)
    inputs = list(dict.fromkeys(x for n in nodes for x in n.all_input_nodes if x not in inside))
    results = [node for node in nodes if not inside.issuperset(node.users)]
    if not (
        all(isinstance(_example(node), (Tensor, SymInt)) for node in inputs)
        and all(isinstance(_example(node), Tensor) for node in results)
        and all(map(_only_computes, nodes))
    ):
        return None
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    for node, copy in copies.items():
        copy.meta = {"example_value": _example(node)}
    graph.output([copies[node] for node in results])
    key = trace_key(graph)
    return key and Block(nodes, inputs, results, graph, key.digest)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _only_computes(node: fx.Node) -> bool:
    """False for a switch such as `no_grad`, and where a size comes from data."""
    values = pytree.tree_leaves([_example(n) for n in (node, *node.all_input_nodes[:1])])
    tensors = [value for value in values if isinstance(value, Tensor)]
    numbers = [value for value in values if type(value) in NUMBER_TYPES]
    gives_number = type(_example(node)) in NUMBER_TYPES or node.target is getitem
    return bool(tensors or gives_number) and not has_free_unbacked_symbols([*tensors, *numbers])


def with_calls_for(
    graph: fx.Graph, blocks: Sequence[Block], caller: Callable[[Block], Callable[..., Any]]
) -> fx.Graph:
    """A copy of the graph that has one call in place of each block."""
    ends = {block.nodes[-1]: block for block in blocks}
    replaced = {node for block in blocks for node in block.nodes}
    outer = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node not in replaced:
            copies[node] = outer.node_copy(node, copies.__getitem__)
            aot.keep_source(node, copies[node])
        elif block := ends.get(node):
            call = outer.call_function(caller(block), tuple(copies[x] for x in block.inputs))
            for i, result in enumerate(block.results):
                copies[result] = outer.call_function(getitem, (call, i))
    return outer
