"""Catches calls in which a written input shares memory with another input.

A functional graph is right only for the overlaps that it was traced with, and Dynamo has no guard
on them.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch2xla import counters
from torch2xla._compat import _torch
from torch2xla.errors import FallbackWarning, UnsupportedError, explain, user_line
from torch2xla.graph.ops import placeholders, written_inputs
from torch2xla.graph.spec import TensorSpec, spec_of


class OverlapError(UnsupportedError):
    """Raised before the graph runs, so nothing has been written."""


class OverlapCheck:
    def __init__(self, graph: fx.Graph) -> None:
        self.written = written_inputs(graph)
        self._tensors = [
            i
            for i, node in enumerate(placeholders(graph))
            if isinstance(spec := spec_of(node), TensorSpec) and spec.layout == torch.strided
        ]

    def __call__(self, inputs: Sequence[Any]) -> None:
        storages = list(map(_torch.storage_id, map(inputs.__getitem__, self._tensors)))
        if len(set(storages)) == len(storages):
            return
        for i in self.written:
            own = _torch.storage_id(inputs[i])
            for j, storage in zip(self._tensors, storages, strict=True):
                if storage == own and j != i and _torch.may_overlap(inputs[i], inputs[j]):
                    cause = "This call writes to an input that overlaps another, unlike the first."
                    raise OverlapError(explain(cause, user_line(), "For XLA, pass a .clone()."))


def share_storage(inputs: Sequence[Any]) -> bool:
    tensors = [t for t in inputs if isinstance(t, torch.Tensor) and t.layout == torch.strided]
    return len(set(map(_torch.storage_id, tensors))) < len(tensors)


def eager_on_overlap(compiled: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """Runs such a call through Dynamo's own graph, which still writes in place."""
    warned = False

    def run(*args: Any) -> Any:
        nonlocal warned
        try:
            return compiled(*args)
        except OverlapError as error:
            if not warned:
                warnings.warn(f"{error} Such calls run in PyTorch.", FallbackWarning, stacklevel=2)
                warned = True
        counters.count("torch_calls")
        return module(*args)

    return run
