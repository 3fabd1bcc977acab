"""Lists a kernel's arguments, in the order in which its C++ reads them. See native/call.h."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch2xla.converters.dtypes import cast
from torch2xla.converters.registry import converter
from torch2xla.kernels import library

F = TypeVar("F", bound=Callable[..., Any])

# In the order of Type in vectors.h.
TYPES = tuple(map(np.dtype, (np.float32, jnp.bfloat16, np.float16, np.int8)))
# As in call.h. A program with more keeps its exact sizes, as after any failure to pad.
MAX_FACTORS = 16


class Extent(NamedTuple):
    """A dimension's factors in the bucket, and their true sizes. See graph/padded_ops.py."""

    padded: Sequence[int]
    real: Sequence[Any]

    @classmethod
    def whole(cls, size: int) -> Extent:
        return cls([size], [size])

    @classmethod
    def joined(cls, extents: Sequence[Extent]) -> Extent:
        """Several dimensions as one."""
        padded, real = [1], [1]
        for size, true in (pair for extent in extents for pair in zip(*extent, strict=True)):
            if isinstance(true, int) and true == size and isinstance(real[-1], int):
                padded[-1], real[-1] = padded[-1] * size, real[-1] * size
            elif padded == [1]:
                padded, real = [size], [true]
            else:
                padded, real = [*padded, size], [*real, true]
        return cls(padded, real)


def kernel(function: F) -> F:
    """Makes a converter into an op of its own, which the nodes that it serves then call."""
    return converter(function)(function)


class Call:
    def __init__(self, name: str, multiply_adds: int = 0) -> None:
        self.name, self.numbers = name, [library.NAMES.index(name)]
        self._operations = 2 * multiply_adds
        self.inputs: list[Array] = []
        self.outputs: list[jax.ShapeDtypeStruct] = []
        # From an input to the output that takes its place in memory.
        self.aliases: dict[int, int] = {}

    def add(self, *numbers: int) -> None:
        self.numbers += map(int, numbers)

    def add_real(self, *numbers: float) -> None:
        self.numbers += np.array(numbers, np.float64).view(np.int64).tolist()

    def add_size(self, size: int | Array) -> None:
        self.add(size if isinstance(size, int) else -1)
        if not isinstance(size, int):
            self.inputs.append(cast(size, np.int64))

    def add_extent(self, extent: Extent) -> None:
        if len(extent.padded) > MAX_FACTORS:
            raise ValueError(f"a dimension has over {MAX_FACTORS} padded factors")
        self.add(len(extent.padded))
        for size, true in zip(*extent, strict=True):
            self.add(size)
            self.add_size(true)

    def add_input(self, x: Array, as_words: bool = False) -> None:
        """With `as_words`, the kernel takes each four bytes for one float."""
        self.add(0 if as_words else TYPES.index(x.dtype))
        self.inputs.append(x)

    def add_output(self, shape: Sequence[int], dtype: Any) -> None:
        self.outputs.append(jax.ShapeDtypeStruct(tuple(shape), dtype))

    def add_matrix(
        self,
        x: Array,
        rows: Extent | None = None,
        *,
        as_words: bool = False,
        groups: tuple[Array, Array | None] | None = None,
        parts: int = 1,
    ) -> None:
        """A Matrix of sources.h, from an array that may begin with a batch.

        `groups` are the scales and zero points of integers. With `parts`, the batch is made of
        that many matrices that lie side by side.
        """
        count, width = x.shape[-2], x.shape[-1] * x.dtype.itemsize // 4 if as_words else x.shape[-1]
        self.add_input(x, as_words)
        self.add_extent(rows or Extent.whole(count))
        is_batch = x.ndim == 3 and len(x) > 1
        self.add(width, count * width if is_batch else width // parts * (parts > 1))
        self.add(x.size // groups[0].size if groups else 0)
        if groups:
            self.add_input(groups[0])
            self.add(groups[1] is not None)
            if groups[1] is not None:
                self.add_input(groups[1])
        self.add(width // parts)

    def write_over(self, x: Array) -> None:
        """The first output starts out as `x`. The kernel reads no input from here on."""
        self.aliases[len(self.inputs)] = 0
        self.inputs.append(x)

    def wait_for(self, x: Array | None) -> None:
        """Orders this call after that value. The kernel reads no input from here on.

        XLA copies a weight before updating it in place, unless the update follows from all its
        readers. So a weight's gradient waits for the input's.
        """
        self.inputs += [] if x is None else [x]

    def run(self) -> Sequence[Array]:
        name = library.PREFIX + self.name
        call = jax.ffi.ffi_call(name, self.outputs, input_output_aliases=self.aliases)
        numbers = np.array(self.numbers, np.int64)
        return call(*self.inputs, numbers=numbers, operations=np.int64(self._operations))


def operations_in(compiled: jax.stages.Compiled) -> int:
    """Those of the kernels' products, which XLA's own count leaves out."""
    return sum(map(int, re.findall(r"operations = (\d+) : i64", compiled.as_text() or "")))
