"""Gives a captured graph concrete sizes."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from torch2xla._compat import _torch
from torch2xla.graph.editing import add_input
from torch2xla.graph.facts import body_of, note
from torch2xla.graph.ops import with_roles
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of
from torch2xla.graph.symbols import Bindings, Sizes


def specialize(graph: fx.Graph, bindings: Bindings, rules: type = _torch.NumberRules) -> fx.Graph:
    """A copy in which each number that `bindings` determines is a literal.

    Placeholders keep their positions, used or not. A scalar one whose symbols are unbound stays a
    run-time input. `rules` does the arithmetic, for sizes that are not Python ints.
    """
    sizes = Sizes(bindings, rules)
    static = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        spec = spec_of(node)
        if isinstance(spec, ScalarSpec) and sizes.knows(spec.expr):
            copies[node] = spec = sizes(spec.expr)
        elif isinstance(spec, (int, float)):
            copies[node] = spec
        if node in copies and node.op != "placeholder":
            continue
        copy = static.node_copy(node, copies.__getitem__)
        copies.setdefault(node, copy)
        note(copy, spec=sizes.of(spec))
        if (body := body_of(node)) is not None:
            note(copy, constant=specialize(body, bindings, rules))
    return static


def isolate(node: fx.Node, with_results: bool = False) -> fx.Graph:
    """A graph of this node alone."""
    graph = fx.Graph()

    def declare(source: fx.Node) -> fx.Node:
        is_constant = source.op == "get_attr"
        return (
            graph.node_copy(source) if is_constant else add_input(graph, source.name, like=source)
        )

    inputs = {source: declare(source) for source in node.all_input_nodes}
    copy = graph.node_copy(node, inputs.__getitem__)
    ends = [copy] if with_results else []
    if with_results and isinstance(specs := spec_of(node), tuple):
        parts = (graph.call_function(operator.getitem, (copy, i)) for i in range(len(specs)))
        ends = [note(part, spec=spec) for part, spec in zip(parts, specs, strict=True)]
    graph.output(tuple(end for end in ends if isinstance(spec_of(end), TensorSpec)))
    return with_roles(graph)
