"""Captured graphs, and whatever holds them, as bytes."""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.graph.capture import as_module
from torch2xla.graph.ops import op_name


class _Reference(NamedTuple):
    position: int


def dumps(value: Any, lines: Sequence[str] = ()) -> bytes:
    """Each of the stack traces in `lines` is stored by its position, so the code may move."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.positions = {line: i for i, line in enumerate(lines)}
    pickler.dump(value)
    return stream.getvalue()


def loads(data: bytes, lines: Sequence[str] = ()) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.lines = lines
    return unpickler.load()


def _rows(graph: fx.Graph) -> list[Any]:
    positions = {node: _Reference(i) for i, node in enumerate(graph.nodes)}
    return [
        (n.op, n.name, n.target, *fx.node.map_arg((n.args, n.kwargs), positions.get), n.meta)
        for n in graph.nodes
    ]


def _graph(rows: list[Any]) -> fx.Graph:
    graph = fx.Graph()
    nodes: list[fx.Node] = []

    def resolve(value: Any) -> Any:
        if isinstance(value, _Reference):
            return nodes[value.position]
        if isinstance(value, dict):
            return {key: resolve(item) for key, item in value.items()}
        return type(value)(map(resolve, value)) if isinstance(value, (list, tuple)) else value

    for op, name, target, args, kwargs, meta in rows:
        nodes.append(graph.create_node(op, target, resolve(args), resolve(kwargs), name))
        nodes[-1].meta = meta
    return graph


def _op(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    positions: dict[str, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.positions.get(value) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (_torch.OpOverload, _torch.HigherOrderOperator)):
            return _op, (op_name(value),)
        if isinstance(value, fx.Graph):
            return _graph, (_rows(value),)
        if isinstance(value, fx.GraphModule):
            return as_module, (value.graph,)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    lines: Sequence[str]

    def persistent_load(self, position: int) -> str:
        return self.lines[position]
