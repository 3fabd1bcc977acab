"""Traces a function, and its backward pass, into one functional graph, without AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from torch2xla._compat._torch import Decompositions, no_autocast, training
from torch2xla.errors import UnsupportedError
from torch2xla.graph.capture import capture
from torch2xla.graph.editing import add_write
from torch2xla.graph.ops import outputs, placeholders, with_roles

# Where a backward pass starts: tensors, each with its cotangent. That of a loss is None.
Seeds = Sequence[tuple[Tensor, Tensor | None]]


class ReshapedInput(UnsupportedError):
    """A captured graph can write an input's values, and not its shape or strides."""


class Joint(NamedTuple):
    """The module returns each written input's new value, the results, and then the gradients."""

    module: fx.GraphModule
    # Positions among the inputs. One that the seeds do not depend on has no gradient.
    written: list[int]
    differentiated: list[int]
    reshapes_an_input: bool

    def outputs(self, graph: fx.Graph) -> tuple[list[Any], list[Any], dict[int, Any]]:
        """Those three parts, of the module's graph or of a copy."""
        values = outputs(graph)
        start, end = len(self.written), len(values) - len(self.differentiated)
        gradients = dict(zip(self.differentiated, values[end:], strict=True))
        return values[:start], values[start:end], gradients

    def captured(self) -> fx.Graph:
        """A graph that writes its inputs, and returns the results and the gradients."""
        if self.reshapes_an_input:
            raise ReshapedInput("it changes the shape or strides of an input in place")
        graph = capture(self.module)
        inputs, end = placeholders(graph), graph.output_node()
        new_values, results, gradients = self.outputs(graph)
        with graph.inserting_before(end):
            for position, value in zip(self.written, new_values, strict=True):
                add_write(inputs[position], value)
        end.args = ((*results, *gradients.values()),)
        return with_roles(graph)


def trace_joint(
    forward: Callable[..., tuple[Sequence[Any], Seeds]],
    fakes: Sequence[Any],
    decompositions: Decompositions | None = None,
    finish_gradient: Callable[[Tensor], Tensor] = lambda gradient: gradient,
) -> Joint:
    """`forward` gives its results and the seeds, if any. It may write inputs. Needs a fake mode."""
    noted: list[Any] = []

    def joint(*fakes: Any) -> list[Any]:
        inputs = list(map(training.to_fun, fakes))
        start_effects()
        results, seeds = forward(*inputs)
        tensors = {i: value for i, value in enumerate(inputs) if isinstance(value, Tensor)}
        found = _gradients(seeds, tensors) if seeds else {}
        written = [i for i, tensor in tensors.items() if training.was_written(tensor)]
        noted.extend([written, list(found), any(map(training.was_reshaped, tensors.values()))])
        values = [*(inputs[i] for i in written), *results, *map(finish_gradient, found.values())]
        return list(map(training.from_fun, values))

    with training.functional_tracing() as start_effects:
        module = make_fx(joint, decompositions)(*fakes)
    return Joint(module, *noted)


def _gradients(seeds: Seeds, inputs: dict[int, Tensor]) -> dict[int, Tensor]:
    wanted = {i: tensor for i, tensor in inputs.items() if tensor.requires_grad}
    tensors, cotangents = zip(*seeds, strict=True)
    with no_autocast():
        found = torch.autograd.grad(tensors, list(wanted.values()), cotangents, allow_unused=True)
    return {i: gradient for i, gradient in zip(wanted, found, strict=True) if gradient is not None}
