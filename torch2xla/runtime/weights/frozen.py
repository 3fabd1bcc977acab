"""freeze=True: computes what depends on the weights alone once, from a snapshot of them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.errors import OptionError, explain, user_line
from torch2xla.graph.capture import as_module
from torch2xla.graph.facts import Role
from torch2xla.graph.ops import inputs_with
from torch2xla.passes.folding import Folded, fold
from torch2xla.runtime.weights import changes


def refuse_gradients(module: fx.GraphModule) -> None:
    results = (
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    )
    if any(getattr(result, "grad_fn", None) is not None for result in results):
        cause = "freeze=True is for inference, and this call needs gradients."
        remedy = "Call the model under torch.no_grad(), or remove freeze=True."
        raise OptionError(explain(cause, user_line(), remedy))


class _Freezings:
    """Counts calls of torch.compile that freeze. It gives each of them the graphs of the first."""

    _compiled = _count = 0

    @classmethod
    def count(cls) -> int:
        if cls._compiled != (compiled := _torch.compiled_count()):
            cls._count = _torch.times_compiled(lambda options: options.get("freeze") is True)
            cls._compiled = compiled
        return cls._count


class FrozenGraph:
    """Runs a graph on a snapshot of its weights. A buffer that is seen to change is left live."""

    def __init__(self, graph: fx.Graph, build: Callable[..., Any]) -> None:
        self.graph, self._build = graph, build
        self._frozen: _Frozen | None = None
        self._lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Any:
        if _torch.observing_mode_active():
            return self._as_traced(inputs)
        frozen = self._frozen or self._refold(inputs)
        snapshot = frozen.snapshot(inputs)
        while changed := snapshot.changed_buffers(inputs):
            # The model may write it beyond a graph break, so it is state and not a weight.
            frozen = self._refold(inputs, changed)
            snapshot = frozen.snapshot(inputs)
        return frozen.run([*(inputs[i] for i in frozen.folded.others), *snapshot.constants])

    @cached_property
    def _as_traced(self) -> Callable[[list[Any]], Any]:
        """For a dispatch mode, which must see eager's ops."""
        return self._build(self.graph)

    def _refold(self, inputs: list[Any], live: Sequence[int] = ()) -> _Frozen:
        with self._lock, _torch.neutral_dispatch():
            if self._frozen is None:
                positions = set(inputs_with(self.graph, Role.WEIGHT))
            elif set(live).isdisjoint(self._frozen.folded.weights):
                return self._frozen  # another thread got here first
            else:
                positions = set(self._frozen.folded.weights).difference(live)
            folded = fold(self.graph, positions)
            self._frozen = _Frozen(folded, self._build(folded.main), inputs)
            return self._frozen


class _Frozen:
    """Dynamo gives one graph to all models of a class, so each has its own snapshot."""

    def __init__(self, folded: Folded, run: Callable[..., Any], inputs: list[Any]) -> None:
        self.folded, self.run = folded, run
        self._parameters = [i for i in folded.weights if isinstance(inputs[i], torch.nn.Parameter)]
        self._snapshots: dict[tuple[int, ...], _Constants] = {}
        self._freezings = _Freezings.count()
        self._lock = threading.Lock()

    def snapshot(self, inputs: list[Any]) -> _Constants:
        if self._freezings != (freezings := _Freezings.count()):
            self._freezings, self._snapshots = freezings, {}
        parameters = [inputs[i] for i in self._parameters]
        # An entry is kept while all these storages live, but their memory may move and be reused.
        key = (*map(id, parameters), *map(torch.Tensor.data_ptr, parameters))
        return self._snapshots.get(key) or self._take(key, inputs)

    def _take(self, key: tuple[int, ...], inputs: list[Any]) -> _Constants:
        with self._lock, _torch.neutral_dispatch():
            if key not in self._snapshots:
                weights = self.folded.weights
                constants = as_module(self.folded.constants).forward(*(inputs[i] for i in weights))
                buffers = sorted(set(weights).difference(self._parameters))
                marks = [(i, inputs[i], _mark(inputs[i])) for i in buffers]
                self._snapshots[key] = _Constants(constants, marks)
                # A weak reference to the tensor itself would make torch.utils.swap_tensors raise.
                for i in self._parameters:
                    weakref.finalize(inputs[i].untyped_storage(), _drop, weakref.ref(self), key)
            return self._snapshots[key]


@dataclass(frozen=True)
class _Constants:
    constants: Sequence[torch.Tensor]
    buffers: list[tuple[int, torch.Tensor, int]]

    def changed_buffers(self, inputs: list[Any]) -> list[int]:
        return [i for i, t, mark in self.buffers if inputs[i] is not t or _mark(t) != mark]


def _mark(buffer: torch.Tensor) -> int:
    return changes.stamp(buffer.untyped_storage())


def _drop(owner: weakref.ref[_Frozen], key: tuple[int, ...]) -> None:
    if (frozen := owner()) is not None:
        frozen._snapshots.pop(key, None)
