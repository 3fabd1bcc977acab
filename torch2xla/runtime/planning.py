"""Programs for devices that are not here. A call is noted, and gives tensors of zeros."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import Sharding
from torch import Tensor

from torch2xla._compat import _torch
from torch2xla.compiler.executable import Executable, device_bytes
from torch2xla.compiler.signature import Signature, stored
from torch2xla.errors import Error, explain, user_line
from torch2xla.graph.spec import TensorSpec
from torch2xla.runtime import memory
from torch2xla.runtime.program import Program
from torch2xla.runtime.weights import residence


@dataclass
class Ledger:
    """What one device would hold, call by call."""

    # In the order of their first calls.
    programs: list[PlannedProgram] = field(default_factory=list)
    peak_bytes: int = 0
    # By storage and offset. A tensor counts for as long as torch keeps it.
    _held: dict[tuple[int, int], tuple[weakref.ref[Any], int]] = field(default_factory=dict)

    def hold(self, tensor: Tensor, spec: TensorSpec, sharding: Sharding) -> None:
        size = math.prod(sharding.shard_shape(stored(spec).shape)) * spec.dtype.itemsize
        self._held[_place(tensor)] = weakref.ref(tensor.untyped_storage()), size

    def note_call(self, program: PlannedProgram, inputs: Sequence[Tensor]) -> None:
        if program not in self.programs:
            self.programs.append(program)
        self._held = {place: held for place, held in self._held.items() if held[0]() is not None}
        passed = set(map(_place, inputs))
        others = sum(size for place, (_, size) in self._held.items() if place not in passed)
        own = sum(device_bytes(program.executable.compiled).values())
        self.peak_bytes = max(self.peak_bytes, others + own)


def _place(tensor: Tensor) -> tuple[int, int]:
    return _torch.storage_id(tensor), int(tensor.storage_offset())


_ledger: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def planning() -> Iterator[Ledger]:
    token = _ledger.set(ledger := Ledger())
    try:
        yield ledger
    finally:
        _ledger.reset(token)


class PlannedProgram(Program):
    def __init__(self, executable: Executable, signature: Signature) -> None:
        self.executable, self.signature = executable, signature

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if (ledger := _ledger.get()) is None:
            cause = "This device can be compiled for, but nothing can run on it."
            raise Error(explain(cause, user_line(), "Pass one of jax.devices()."))
        signature, executable = self.signature, self.executable
        assert executable.shardings is not None
        ledger.note_call(self, tensors)
        for passed in zip(tensors, signature.inputs, executable.shardings.inputs, strict=True):
            ledger.hold(*passed)
        results = []
        shardings = executable.compiled.output_shardings[signature.writes :]
        for spec, sharding in zip(signature.results, shardings, strict=False):
            results.append(result := memory.hollow(spec))
            ledger.hold(result, spec, sharding)
            # A later program takes it as this one left it.
            array: Any = jax.ShapeDtypeStruct(stored(spec).shape, bool, sharding=sharding)
            residence.enrol(result, "value", spec.dim_order).hold(array)
        return results
