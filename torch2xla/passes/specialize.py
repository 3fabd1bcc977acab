"""Gives a captured graph concrete sizes."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from torch import fx

from torch2xla._compat import _torch
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of
from torch2xla.graph.symbols import Bindings, evaluate, free_symbols


def specialize(graph: fx.Graph, bindings: Bindings, rules: type = _torch.NumberRules) -> fx.Graph:
    """A copy in which each number that `bindings` determines is a literal.

    Placeholders keep their positions, used or not. A scalar one whose symbols are unbound stays a
    run-time input. `rules` does the arithmetic, for sizes that are not Python ints.
    """
    value = cache(lambda expr: evaluate(expr, bindings, rules))

    def is_bound(expr: Any) -> bool:
        return all(symbol in bindings for symbol in free_symbols([expr]))

    def concrete(spec: Any) -> Any:
        if isinstance(spec, tuple):
            return tuple(map(concrete, spec))
        if not bindings or not isinstance(spec, TensorSpec):
            return spec
        return replace(
            spec,
            shape=tuple(map(value, spec.shape)),
            stride=tuple(map(value, spec.stride)),
            offset=value(spec.offset) if is_bound(spec.offset) else None,
        )

    static = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        spec = spec_of(node)
        if isinstance(spec, ScalarSpec) and is_bound(spec.expr):
            copies[node] = spec = value(spec.expr)
        elif isinstance(spec, (int, float)):
            copies[node] = spec
        if node in copies and node.op != "placeholder":
            continue
        copy = static.node_copy(node, copies.__getitem__)
        copies.setdefault(node, copy)
        copy.meta["spec"] = concrete(spec)
        if isinstance(body := node.meta.get("value"), fx.GraphModule):
            copy.meta["value"] = specialize(body.graph, bindings, rules)
    return static


def isolate(node: fx.Node) -> fx.Graph:
    """A graph of this node alone."""
    graph = fx.Graph()

    def declare(source: fx.Node) -> fx.Node:
        copy = (
            graph.node_copy(source) if source.op == "get_attr" else graph.placeholder(source.name)
        )
        copy.meta = dict(source.meta)
        return copy

    inputs = {source: declare(source) for source in node.all_input_nodes}
    graph.node_copy(node, inputs.__getitem__)
    graph.output(())
    return graph
