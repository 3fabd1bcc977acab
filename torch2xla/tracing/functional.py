"""Traces a function that may write to its inputs into a functional captured graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from torch2xla._compat._torch import training
from torch2xla.training.errors import CannotFuse


@dataclass(frozen=True)
class Traced:
    """A captured graph that returns the new values of the inputs at `written`, then its results."""

    graph: fx.Graph
    written: tuple[int, ...]


def trace_functional(
    function: Callable[..., Sequence[Any]], fakes: Sequence[Any]
) -> tuple[fx.GraphModule, tuple[int, ...]]:
    """The aten graph, in the form of `Traced`, and the positions written. Needs a fake mode."""
    written: list[int] = []

    def functional(*inputs: Any) -> list[Any]:
        wrapped = list(map(training.to_fun, inputs))
        results = function(*wrapped)
        tensors = [(i, value) for i, value in enumerate(wrapped) if isinstance(value, Tensor)]
        if any(training.was_reshaped(tensor) for _, tensor in tensors):
            raise CannotFuse("it changes the shape or strides of an input in place")
        written.extend(i for i, tensor in tensors if training.was_written(tensor))
        return list(map(training.from_fun, [*(wrapped[i] for i in written), *results]))

    with training.functional_tracing():
        module = make_fx(functional)(*fakes)
    return module, tuple(written)
