"""Calls an Executable with tensors, in the one order that keeps state whole."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from jax import Array
from torch import Tensor

from torch2xla._support import counters
from torch2xla.compiler.executable import Executable
from torch2xla.converters.context import NO_FAILURE
from torch2xla.runtime.crossing import Crossing
from torch2xla.runtime.interrupts import Commit


class Program:
    def __init__(self, executable: Executable, crossing: Crossing) -> None:
        self.executable, self._crossing = executable, crossing
        self._checks_after = bool(executable.checks) and executable.precheck is None
        is_fixed = crossing.reuses_seed and not executable.is_random
        self._fixed_seed = crossing.seed(is_random=False) if is_fixed else None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        crossing = self._crossing
        if crossing.lock is not None:
            with crossing.lock, Commit() as commit:
                try:
                    return self._run_and_write(tensors, commit)
                finally:
                    crossing.forget_call()
        outputs = self.executable.compiled(*crossing.arrays(tensors), self._seed())
        crossing.wait(outputs)
        self._finish(outputs)
        return crossing.results(outputs)

    def _run_and_write(self, tensors: Sequence[Tensor], commit: Commit) -> list[Tensor]:
        crossing, executable = self._crossing, self.executable
        writes = crossing.signature.writes
        arrays, seed = crossing.arrays(tensors), self._seed()
        if executable.precheck is not None:
            self._raise_for(executable.precheck(*arrays, seed))
        if writes:
            commit.begin()
        with crossing.donating(tensors) as returned:
            # No Python runs between the call and the append, so nothing can drop the outputs.
            returned.extend(map(partial(executable.compiled, *arrays), [seed]))
            crossing.wait(returned[0])
        self._finish(returned[0])
        if writes:
            crossing.write(tensors[:writes], returned[0])
        return crossing.results(returned[0][writes:])

    def _seed(self) -> Array:
        if self._fixed_seed is not None:
            return self._fixed_seed
        return self._crossing.seed(self.executable.is_random)

    def _finish(self, outputs: list[Array]) -> None:
        counters.count("xla_calls")
        if self._checks_after:
            self._raise_for(outputs[-1])

    def _raise_for(self, failure: Array) -> None:
        if (code := self._crossing.failure_code(failure)) != NO_FAILURE:
            raise self.executable.checks[code].exception()
