"""Which entries of a padded array are real, for a converter that mixes entries."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import along, where
from torch2xla.converters.dtypes import cast


class Real:
    """Without padding, `only` changes nothing and `count` is the array's own."""

    def __init__(self, extents: Iterable[Sequence[Any]] = ()) -> None:
        self._extents = {dim: (bucket, true) for dim, bucket, true in extents}

    @property
    def axes(self) -> list[int]:
        return list(self._extents)

    def flags(self, axis: int) -> Array | None:
        if axis not in self._extents:
            return None
        bucket, true = self._extents[axis]
        inside = (
            lax.broadcasted_iota(np.int32, bucket, d) < cast(size, np.int32)
            for d, size in enumerate(true)
        )
        return reduce(lax.bitwise_and, inside).ravel()

    def only(self, x: Array, axes: Iterable[int], neutral: Any = 0) -> Array:
        """Selects, and does not multiply, since junk may be NaN."""
        masks = [along(f, x.shape, axis) for axis in axes if (f := self.flags(axis)) is not None]
        return where(reduce(lax.bitwise_and, masks), x, neutral) if masks else x

    def count(self, shape: Any, axes: Iterable[int]) -> Any:
        extents = (self._extents[a][1] if a in self._extents else [shape[a]] for a in axes)
        return math.prod(size for true in extents for size in true)
