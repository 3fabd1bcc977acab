"""freeze=True: computes what depends on the weights alone once, from a snapshot of them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx

from torch2xla import _torch
from torch2xla.errors import OptionError, explain, user_line
from torch2xla.graph.capture import as_module
from torch2xla.graph.folding import Folded, fold


def frozen_inputs(module: fx.GraphModule, example_inputs: Sequence[Any]) -> set[int]:
    """The ids of the parameters and buffers among a Dynamo graph's inputs."""
    results = (
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    )
    if any(getattr(result, "grad_fn", None) is not None for result in results):
        cause = "freeze=True is for inference, and this call needs gradients."
        remedy = "Call the model under torch.no_grad(), or remove freeze=True."
        raise OptionError(explain(cause, user_line(), remedy))
    inputs = zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True)
    return {
        id(value)
        for node, value in inputs
        if isinstance(value, torch.nn.Parameter) or "._buffers[" in _torch.source_name(node)
    }


class FrozenGraph:
    """Dynamo gives one graph to all models of a class, so each set of weights has its snapshot."""

    def __init__(self, graph: fx.Graph, weights: set[int], build: Callable[..., Any]) -> None:
        self.graph, self._weight_ids, self._build = graph, weights, build
        self._folded: Folded | None = None
        self._snapshots: dict[tuple[int, ...], list[torch.Tensor]] = {}
        self._lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Any:
        if _torch.observing_mode_active():
            return self._in_torch(*inputs)
        folded = self._folded or self._fold(inputs)
        weights = [inputs[i] for i in folded.weights]
        constants = self._snapshots.get(_identity(weights))
        if constants is None:
            constants = self._take_snapshot(folded, weights)
        return self.run([*(inputs[i] for i in folded.others), *constants])

    @cached_property
    def _in_torch(self) -> Callable[..., Any]:
        """The graph as traced, for a dispatch mode that must see eager's ops."""
        run = self._build(self.graph)
        return lambda *inputs: run(list(inputs))

    def _fold(self, inputs: list[Any]) -> Folded:
        with self._lock:
            if self._folded is None:
                positions = {i for i, value in enumerate(inputs) if id(value) in self._weight_ids}
                with _torch.neutral_dispatch():
                    folded = fold(self.graph, positions)
                self.run = self._build(folded.main)
                self._folded = folded
            return self._folded

    def _take_snapshot(self, folded: Folded, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        key, snapshots = _identity(weights), self._snapshots
        with self._lock, _torch.neutral_dispatch():
            if key not in snapshots:
                snapshots[key] = list(as_module(folded.constants).forward(*weights))
                # A weak reference to the tensor itself would make torch.utils.swap_tensors raise.
                for weight in weights:
                    weakref.finalize(weight.untyped_storage(), _drop, weakref.ref(self), key)
            return snapshots[key]


def _identity(weights: list[torch.Tensor]) -> tuple[int, ...]:
    """Sound for as long as the snapshot is kept, which is while all these storages live."""
    return tuple(map(torch.Tensor.data_ptr, weights))


def _drop(owner: weakref.ref[FrozenGraph], key: tuple[int, ...]) -> None:
    if (graph := owner()) is not None:
        graph._snapshots.pop(key, None)
