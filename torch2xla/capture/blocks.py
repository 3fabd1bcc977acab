"""Finds the blocks of a Dynamo graph that repeat.

Blocks are compared by the calls that Dynamo recorded. So a layer with another flag, a hook or an
adapter differs from its neighbours, whatever its class.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import SymInt, Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from torch2xla._compat._torch import aot, graph_modules, pytree
from torch2xla.compiler.cache.key import trace_key
from torch2xla.graph.ops import placeholders
from torch2xla.graph.repeats import Stretch, recurring
from torch2xla.graph.spec import NUMBER_TYPES, describe


@dataclass(frozen=True, eq=False)
class Block(Stretch):
    # The calls by themselves. Equal keys mean equal graphs.
    graph: fx.Graph
    key: Hashable

    def run(self, args: Sequence[Any]) -> list[Any]:
        """Makes the calls one by one, each under its own line and module."""
        interpreter = fx.Interpreter(nn.Module(), garbage_collect_values=False, graph=self.graph)
        interpreter.env = dict(zip(self.inputs, args, strict=True))
        for node in self.nodes:
            interpreter.env[node] = interpreter.run_node(node)
        return [interpreter.env[node] for node in self.results]


def repeated_blocks(graph: fx.Graph) -> list[Block]:
    """The outermost calls of submodules that recur."""
    graphs: dict[Stretch, fx.Graph] = {}

    def key_of(stretch: Stretch) -> Hashable:
        if not (
            all(isinstance(example(node), (Tensor, SymInt)) for node in stretch.inputs)
            and all(isinstance(example(node), Tensor) for node in stretch.results)
            and all(map(_only_computes, stretch.nodes))
        ):
            return None
        graphs[stretch], copies = stretch.by_itself()
        for node, copy in copies.items():
            copy.meta = {"example_value": example(node)}
        key = trace_key(graphs[stretch])
        return key and key.digest

    found = recurring(list(graph.nodes), _owner, key_of)
    return [Block(s.nodes, s.inputs, s.results, graphs[s], key) for s, key in found.items()]


def _owner(node: fx.Node, depth: int) -> str | None:
    stack = node.meta.get("nn_module_stack") if node.op.startswith("call") else None
    return next(itertools.islice(stack or (), depth, None), None)


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def nested_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for part in graph_modules(module) for node in part.graph.nodes]


def _only_computes(node: fx.Node) -> bool:
    """False for a switch such as `no_grad`, and where a size comes from data."""
    values = pytree.tree_leaves([example(n) for n in (node, *node.all_input_nodes[:1])])
    tensors = [value for value in values if isinstance(value, Tensor)]
    numbers = [value for value in values if type(value) in NUMBER_TYPES]
    gives_number = type(example(node)) in NUMBER_TYPES or node.target is getitem
    return bool(tensors or gives_number) and not has_free_unbacked_symbols([*tensors, *numbers])


def only_read_by(blocks: Sequence[Block], graph: fx.Graph) -> dict[fx.Node, int]:
    """The positions of the parameters that go nowhere else, and cannot need a gradient."""
    inside = {node for block in blocks for node in block.nodes}
    may_track = torch.is_grad_enabled() or aot.switches_grad_mode(graph)

    def is_idle(value: Any) -> bool:
        if not isinstance(value, nn.Parameter) or (may_track and value.requires_grad):
            return False
        spec = describe(value)
        is_plain = spec.layout == torch.strided and not (value.is_conj() or value.is_neg())
        return is_plain and spec.offset == 0 and not free_symbols(value)

    return {
        node: i
        for i, node in enumerate(placeholders(graph))
        if node.users and inside.issuperset(node.users) and is_idle(example(node))
    }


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
