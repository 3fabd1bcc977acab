"""Traces a function that may write to its inputs, without AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from torch2xla._compat._torch import Decompositions, training
from torch2xla.errors import UnsupportedError
from torch2xla.graph.capture import capture
from torch2xla.graph.editing import add_write
from torch2xla.graph.ops import outputs, placeholders, with_roles


class ReshapedInput(UnsupportedError):
    """A captured graph can write an input's values, and not its shape or strides."""


def functional_module(
    function: Callable[..., Sequence[Any]],
    fakes: Sequence[Any],
    decompositions: Decompositions | None = None,
) -> tuple[fx.GraphModule, list[int]]:
    """Also which inputs it writes. Their new values are its first results. Needs a fake mode."""
    written: list[int] = []

    def functional(*inputs: Any) -> list[Any]:
        wrapped = list(map(training.to_fun, inputs))
        results = function(*wrapped)
        tensors = [(i, value) for i, value in enumerate(wrapped) if isinstance(value, Tensor)]
        if any(training.was_reshaped(tensor) for _, tensor in tensors):
            raise ReshapedInput("it changes the shape or strides of an input in place")
        written.extend(i for i, tensor in tensors if training.was_written(tensor))
        return list(map(training.from_fun, [*(wrapped[i] for i in written), *results]))

    with training.functional_tracing():
        return make_fx(functional, decompositions)(*fakes), written


def trace_functional(
    function: Callable[..., Sequence[Any]],
    fakes: Sequence[Any],
    edit: Callable[[fx.GraphModule], None] | None = None,
) -> fx.Graph:
    """The captured graph. `edit` sees it while it still has fake tensors. Needs a fake mode."""
    module, written = functional_module(function, fakes)
    if edit is not None:
        edit(module)
    graph = capture(module)
    inputs, values, end = placeholders(graph), outputs(graph), graph.output_node()
    with graph.inserting_before(end):
        for position, value in zip(written, values, strict=False):
            add_write(inputs[position], value)
    end.args = (tuple(values[len(written) :]),)
    return with_roles(graph)
