"""Finds the blocks of a specialised graph that can be one JAX function, traced and lowered once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

from torch import fx

from torch2xla.graph.facts import facts, note
from torch2xla.graph.ops import is_write
from torch2xla.graph.repeats import Stretch, recurring
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of
from torch2xla.kernels.convolution import KERNELS as CONVOLUTIONS


def repeated_blocks(graph: fx.Graph) -> dict[Stretch, tuple[str, fx.Graph]]:
    """For each, its module's path, and the graph that it shares with its repeats."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    bodies: dict[Hashable, fx.Graph] = {}
    blocks = {}
    for stretch, key in recurring(calls, _owner, _key).items():
        path = _common_path(stretch)
        if key not in bodies:
            bodies[key] = _body(stretch, path)
        blocks[stretch] = path, bodies[key]
    return blocks


def _steps(node: fx.Node) -> list[str]:
    return facts(node).origin.module_path.split(".")


def _owner(node: fx.Node, depth: int) -> str | None:
    steps = _steps(node)
    return steps[depth] if depth < len(steps) and not is_write(node) else None


def _common_path(stretch: Stretch) -> str:
    levels = zip(*map(_steps, stretch.nodes), strict=False)
    common = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return ".".join(names[0] for names in common)


def _key(stretch: Stretch) -> Hashable:
    crossing = map(spec_of, (*stretch.inputs, *stretch.results))
    if not all(isinstance(spec, (TensorSpec, ScalarSpec)) for spec in crossing):
        return None
    # `laid_out` carries a layout from each convolution to the next.
    if any(node.target in CONVOLUTIONS for node in stretch.nodes):
        return None
    places = {node: i for i, node in enumerate((*stretch.inputs, *stretch.nodes))}
    start = len(_common_path(stretch))

    def argument(value: Any) -> Hashable:
        if isinstance(value, fx.Node):
            return places[value]
        if isinstance(value, (list, tuple)):
            return tuple(map(argument, value))
        return repr(value)

    def call(node: fx.Node) -> Hashable:
        op, line, path = facts(node).origin
        given = argument([node.args, list(node.kwargs.items())])
        return node.target, given, spec_of(node), op, line, path[start:]

    inputs, results = map(spec_of, stretch.inputs), map(places.get, stretch.results)
    return tuple(inputs), tuple(map(call, stretch.nodes)), tuple(results)


def _body(stretch: Stretch, path: str) -> fx.Graph:
    graph, copies = stretch.by_itself()
    for node, copy in copies.items():
        origin = facts(node).origin
        inner = origin._replace(module_path=origin.module_path[len(path) + 1 :])
        note(copy, spec=spec_of(node), origin=inner)
    return graph
