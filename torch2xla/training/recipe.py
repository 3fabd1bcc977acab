"""All that a step's graph depends on besides its loss, as plain data that holds no tensor.

A parameter is known by its place in the optimizer, and an input by its place in the graph.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from torch2xla.compiler.cache.coverage import Uncovered, literal, name_of
from torch2xla.compiler.cache.key import tracing_switches
from torch2xla.graph.spec import TensorSpec, describe
from torch2xla.training.rehearsal import Update
from torch2xla.training.tape import Tape


class Operand(NamedTuple):
    is_gradient: bool
    # The parameter whose gradient it is, or else the input.
    at: int
    spec: TensorSpec


class Play(NamedTuple):
    """A tape, how many numbers it takes, and each list of operands that it is played for."""

    tape: Tape
    numbers: int
    units: tuple[tuple[Operand, ...], ...]

    @classmethod
    def of(
        cls,
        update: Update,
        tensors: Sequence[Sequence[Tensor | None]],
        parameters: Mapping[int, int],
        inputs: Mapping[int, int],
    ) -> Play:
        """`parameters` and `inputs` have the places of tensors, by their ids."""

        def operand(tensor: Tensor | None, param: Tensor) -> Operand:
            if tensor is None:
                return Operand(True, parameters[id(param)], describe(param))
            return Operand(False, inputs[id(tensor)], describe(tensor))

        units = (
            tuple(operand(t, unit[s.position]) for t, s in zip(own, update.sources, strict=True))
            for unit, own in zip(update.units, tensors, strict=True)
        )
        return cls(update.tape, len(update.numbers), tuple(units))


class Recipe(NamedTuple):
    # The inputs that follow the loss's own. None is a number.
    others: tuple[TensorSpec | None, ...]
    # The parameter of each gradient that the loss gives. None is not the optimizer's.
    differentiated: tuple[int | None, ...]
    trained: tuple[int, ...]
    # Each parameter whose gradients add up over several calls, and the input that has their sum.
    totals: tuple[tuple[int, int], ...]
    plays: tuple[Play, ...]
    divisor: int
    is_last: bool
    max_grad_norm: float | None
    is_one_gpu: bool

    def setting(self) -> Any:
        """For the disk cache. None if a tape calls an op of the user's."""
        try:
            for play in self.plays:
                for op, *arguments in play.tape.calls:
                    name_of(op)
                    fx.node.map_aggregate(arguments, literal)
        except Uncovered:
            return None
        return self, tracing_switches()
