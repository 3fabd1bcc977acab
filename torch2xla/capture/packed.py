"""Dynamo's own graph, as a record keeps it for the few calls that run it in PyTorch."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch import fx

from torch2xla.graph import serialize
from torch2xla.graph.capture import as_module
from torch2xla.graph.facts import note


class PackedModule:
    """Stands in for the module. After a pickle, that is unpacked only if it is asked for."""

    _packed: bytes

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module

    def __getstate__(self) -> dict[str, bytes]:
        return {"_packed": serialize.dumps(_without_examples(self._module))}

    @cached_property
    def _module(self) -> fx.GraphModule:
        return as_module(serialize.loads(self._packed))

    @property
    def graph(self) -> fx.Graph:
        return self._module.graph

    def forward(self, *args: Any) -> Any:
        return self._module.forward(*args)

    __call__ = forward


def _without_examples(module: fx.GraphModule) -> fx.Graph:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta = {}
        if node.op == "get_attr":
            body: Any = module.get_submodule(str(node.target))
            note(node, constant=as_module(_without_examples(body)))
    return graph
