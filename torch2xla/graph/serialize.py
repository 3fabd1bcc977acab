"""Captured graphs, and whatever holds them, as bytes."""

from __future__ import annotations

import importlib
import io
import marshal
import operator
import pickle
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.graph.capture import as_module
from torch2xla.graph.ops import op_name


class _Reference(NamedTuple):
    position: int


def dumps(value: Any, lines: Sequence[str] = ()) -> bytes:
    """Each of the `lines` is stored by its position, so a stack trace may move with its code."""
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
        if isinstance(value, slice):
            return slice(*resolve((value.start, value.stop, value.step)))
        if isinstance(value, dict):
            return {key: resolve(item) for key, item in value.items()}
        return type(value)(map(resolve, value)) if isinstance(value, (list, tuple)) else value

    for op, name, target, args, kwargs, meta in rows:
        nodes.append(graph.create_node(op, target, resolve(args), resolve(kwargs), name))
        nodes[-1].meta = meta
    return graph


def _op(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _is_renamed(function: FunctionType) -> bool:
    """F.max_pool2d, for one, is a closure that has been given a name."""
    known = getattr(sys.modules.get(function.__module__), function.__name__, None)
    return known is function and function.__qualname__ != function.__name__


def _named(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _code(body: bytes, names: tuple[str, ...], constants: tuple[Any, ...]) -> CodeType:
    return marshal.loads(body).replace(co_names=names, co_consts=constants)


class _Pickler(pickle.Pickler):
    positions: dict[str, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.positions.get(value) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (_torch.OpOverload, _torch.HigherOrderOperator)):
            return _op, (op_name(value),)
        if isinstance(value, _torch.OpOverloadPacket):
            return _op, (str(value),)
        if isinstance(value, CodeType):  # Dynamo's may have constants that marshal does not take
            body = marshal.dumps(value.replace(co_consts=()))
            return _code, (body, value.co_names, value.co_consts)
        if isinstance(value, FunctionType) and _is_renamed(value):
            return _named, (value.__module__, value.__name__)
        if isinstance(value, fx.Graph):
            return _graph, (_rows(value),)
        if isinstance(value, fx.GraphModule):
            return as_module, (value.graph,)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    lines: Sequence[str]

    def persistent_load(self, position: int) -> str:
        return self.lines[position]
