"""Captured graphs as bytes, and as text that identifies them."""

from __future__ import annotations

import hashlib
import io
import operator
import pickle
from typing import Any, NamedTuple

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.graph.capture import as_module
from torch2xla.graph.ops import op_name

# Ops of other namespaces are defined by the user's code, which a key cannot cover.
_FIXED_NAMESPACES = ("aten", "prims", "higher_order")


class _Reference(NamedTuple):
    position: int


def dumps(graph: fx.Graph) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(_rows(graph))
    return stream.getvalue()


def loads(data: bytes) -> fx.Graph:
    return _graph(pickle.loads(data))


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


def _module(rows: list[Any]) -> fx.GraphModule:
    return as_module(_graph(rows))


def _op(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (_torch.OpOverload, _torch.HigherOrderOperator)):
            return _op, (op_name(value),)
        if isinstance(value, fx.GraphModule):
            return _module, (_rows(value.graph),)
        return NotImplemented


def is_fixed_op(target: Any) -> bool:
    """Whether the op's meaning is settled by the versions of torch and torch2xla."""
    namespace = getattr(target, "namespace", None) or getattr(target, "_qualified_op_name", "aten")
    return namespace.split("::")[0] in _FIXED_NAMESPACES


def fingerprint(graph: fx.Graph) -> str | None:
    """The same in any process for the same graph. None if it has ops of the user's."""
    digest = hashlib.sha256()
    for op, _, target, args, kwargs, meta in _rows(graph):
        value = meta.get("value")
        if isinstance(value, fx.GraphModule):
            if (value := fingerprint(value.graph)) is None:
                return None
        elif isinstance(value, torch.Tensor):
            with _torch.neutral_dispatch():
                value = value.tolist()
        if not is_fixed_op(target):
            return None
        name = op_name(target) if hasattr(target, "__qualname__") else str(target)
        name = name if op == "call_function" else op
        digest.update(repr((name, args, kwargs, {**meta, "value": value})).encode())
    return digest.hexdigest()
