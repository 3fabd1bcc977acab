"""Pads a call's tensors on their way into a program, and cuts its results on their way out."""

from __future__ import annotations

import os
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from torch2xla.compiler.passes.padding.pad import Padded, Port
from torch2xla.graph.spec import TensorSpec
from torch2xla.graph.symbols import Sizes
from torch2xla.runtime import weights
from torch2xla.runtime.crossing.strides import check_matches, is_dense, spread

# For tests, and for telling a fault in padding: fills it with NaN and indices far out of range.
IS_POISONED = os.environ.get("TORCH2XLA_POISON_PADDING") == "1"

_BUCKET = "_torch2xla_bucket"


class Frame(NamedTuple):
    """A port at one call's sizes."""

    true: TensorSpec
    padded: TensorSpec
    # Each dimension's factors, in the bucket and truly.
    wide: tuple[int, ...]
    real: tuple[int, ...]

    @classmethod
    def of(cls, port: Port, bucket: Sizes, true: Sizes) -> Frame:
        factors = [factor for dim in port.layout for factor in dim]
        sizes = (tuple(map(at, factors)) for at in (bucket, true))
        return cls(true.of(port.true), bucket.of(port.padded), *sizes)

    def real_part(self, padded: Tensor) -> Tensor:
        return padded.view(self.wide)[tuple(map(slice, self.real))]

    def pad(self, tensor: Tensor) -> Tensor:
        check_matches(tensor, self.true)
        padded = self.padded.empty().fill_(_junk(tensor.dtype))
        self.real_part(padded).copy_(tensor.view(self.real))
        return padded

    def cut(self, padded: Tensor, into: Tensor) -> Tensor:
        into.view(self.real).copy_(self.real_part(padded))
        return into


def _junk(dtype: torch.dtype) -> Any:
    if not IS_POISONED:
        return 0
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max // 2


class Ports:
    """All that one set of true sizes needs in order to use one bucket's program."""

    def __init__(self, padded: Padded, bucket: Sizes, true: Sizes, writes: int) -> None:
        frames: dict[Port, Frame] = {}
        for port in (*padded.inputs.values(), *padded.results.values()):
            if port not in frames:
                frames[port] = Frame.of(port, bucket, true)
        self._inputs = {i: frames[port] for i, port in padded.inputs.items()}
        self._results = {i: frames[port] for i, port in padded.results.items()}
        self._numbers = [number.kind(true(number.expr)) for number in padded.numbers]
        self._written = [i for i in self._inputs if i < writes]

    @torch.no_grad()
    def padded_inputs(self, values: Sequence[Any]) -> list[Any]:
        inputs = [*values, *self._numbers]
        for i, frame in self._inputs.items():
            # A result that stayed padded on its device serves a program with the same bucket.
            padded, made = weights.deferred(values[i])
            if made and made[2:] == frame[2:] and _is_whole(values[i], made.true):
                inputs[i] = padded
            else:
                weights.fetch(values[i])
                inputs[i] = frame.pad(values[i])
        return inputs

    @torch.no_grad()
    def cut_results(
        self, values: Sequence[Any], inputs: Sequence[Any], results: list[Tensor]
    ) -> list[Tensor]:
        """Also copies back what the program wrote to padded inputs."""
        for i in self._written:
            self._inputs[i].cut(inputs[i], values[i])
        for i, frame in self._results.items():
            spec, padded = frame.true, results[i]
            if not is_dense(spec):
                weights.fetch(padded)
                results[i] = spread(frame.cut(padded, spec.reshaped(spec.shape).empty()), spec)
            else:
                results[i] = weights.derive(spec.empty(), padded, frame, Frame.cut)
        return results


def _is_whole(tensor: Tensor, spec: TensorSpec) -> bool:
    return (tensor.shape, tensor.stride(), tensor.storage_offset()) == (spec.shape, spec.stride, 0)


def mark_bucket(results: Sequence[Tensor], public: Container[int], bucket: Any) -> None:
    """Tells the later programs of this call, and its backward pass, which bucket it has."""
    for i, result in enumerate(results):
        if i not in public:
            setattr(result.untyped_storage(), _BUCKET, bucket)


def marked_bucket(values: Sequence[Any], padded: Padded) -> Mapping[sympy.Basic, int] | None:
    """An empty one stands for exact sizes."""
    marks = (getattr(values[i].untyped_storage(), _BUCKET, None) for i in padded.inputs)
    return next((mark for mark in marks if mark is not None), None)
