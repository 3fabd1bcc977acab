"""How tensors become arrays, and arrays tensors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from jax import Array
from torch import Tensor

from torch2xla.compiler.signature import Signature


class Crossing(Protocol):
    """One program's way across. A Program calls these in the order given."""

    signature: Signature
    # Held for the whole of a call. None if calls may overlap: they then write nothing.
    lock: Any
    # Whether one array can stand for the seed of every call that draws no numbers.
    reuses_seed: bool

    def arrays(self, tensors: Sequence[Tensor]) -> list[Array]:
        """The inputs, each in its memory order."""

    def seed(self, is_random: bool) -> Array: ...

    def donating(self, tensors: Sequence[Tensor]) -> AbstractContextManager[list[list[Array]]]:
        """Surrounds the run, which appends its outputs. If that fails, says what state is lost."""

    def wait(self, outputs: list[Array]) -> None:
        """Returns once the inputs may be changed or freed."""

    def failure_code(self, failure: Array) -> int: ...

    def write(self, state: Sequence[Tensor], values: list[Array]) -> None: ...

    def results(self, outputs: list[Array]) -> list[Tensor]: ...

    def forget_call(self) -> None:
        """Lets go of all that `arrays` noted."""
