"""gather and scatter, whose index names a position for each element."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import (
    at_least_1d,
    axis_of,
    broadcast,
    full,
    highest,
    is_empty,
    lowest,
    resized,
    where,
)
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.indexing.advanced import (
    checked,
    out_of_bounds,
    slices_along,
)
from torch2xla.converters.registry import aten, converter
from torch2xla.graph.ops import arguments, op_name
from torch2xla.graph.spec import Size, spec_of

Write = Callable[[Array, Array, Callable[..., Array]], Array]


def _repeated_dims(ctx: Context, axis: int) -> tuple[int, ...]:
    """Dimensions along which the index only repeats itself, so that whole slices can move."""
    node = arguments(ctx.node)["index"]
    if op_name(node.target) not in ("aten.expand.default", "aten.repeat.default"):
        return ()
    before, rank = spec_of(node.args[0]).shape, spec_of(node).ndim
    before = (1,) * (rank - len(before)) + before
    return tuple(d for d in range(rank) if d != axis and before[d] == 1)


def _corner(x: Array, shape: tuple[Size, ...]) -> Array:
    return x if x.shape == shape else lax.slice(x, (0,) * x.ndim, shape)


@dataclass(frozen=True)
class Elements:
    """The elements that an index picks out along `axis`, in XLA's terms."""

    axis: int
    shape: tuple[Size, ...]
    windows: tuple[int, ...]
    indices: Array

    @classmethod
    def at(cls, ctx: Context, x: Array, axis: int, index: Array) -> Elements:
        index, windows, size = at_least_1d(index), _repeated_dims(ctx, axis), x.shape[axis]
        distinct = _corner(
            index, tuple(1 if d in windows else n for d, n in enumerate(index.shape))
        )
        distinct = checked(ctx, distinct, size, out_of_bounds(axis, size), RuntimeError)
        return cls(
            axis, index.shape, windows, lax.expand_dims(lax.squeeze(distinct, windows), [-1])
        )

    @property
    def _numbers(self) -> tuple[tuple[int, ...], ...]:
        indexed = [d for d in range(len(self.shape)) if d not in self.windows]
        batch = tuple(d for d in indexed if d != self.axis)
        return self.windows, (self.axis,), (self.axis,), batch, tuple(map(indexed.index, batch))

    def _covered(self, x: Array) -> Array:
        # The index may be shorter than x in the other dimensions.
        return _corner(x, resized(self.shape, self.axis, x.shape[self.axis]))

    def read(self, x: Array) -> Array:
        sizes = [n if d in self.windows else 1 for d, n in enumerate(self.shape)]
        numbers = lax.GatherDimensionNumbers(*self._numbers)
        return lax.gather(self._covered(x), self.indices, numbers, sizes, mode="promise_in_bounds")

    def write(self, x: Array, values: Array, scatter: Callable[..., Array]) -> Array:
        values = _corner(values, self.shape) if values.ndim else broadcast(values, self.shape)
        numbers = lax.ScatterDimensionNumbers(*self._numbers)
        part = scatter(self._covered(x), self.indices, values, numbers, mode="drop")
        if part.shape == x.shape:
            return part
        config = [(0, whole - n, 0) for whole, n in zip(x.shape, part.shape, strict=True)]
        inside = lax.pad(jnp.ones(part.shape, np.bool_), False, config)
        return where(inside, lax.pad(part, cast(0, x.dtype), config), x)


@converter(aten.gather.default)
def gather(ctx: Context, x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    if is_empty(index):
        return full(ctx.out, 0)
    x = at_least_1d(x)
    elements = Elements.at(ctx, x, axis_of(x, dim), index)
    return full(ctx.out, 0) if is_empty(x) else elements.read(x).reshape(ctx.out.shape)


def _reduce(write: Write, x: Array, source: Array, how: str | None, include_self: bool) -> Array:
    if how is None:
        return write(x, source, lax.scatter)
    dtype = x.dtype
    if dtype == np.bool_:
        x, source = cast(x, np.int32), cast(source, np.int32)
    x, source = widen(x), widen(source)
    if how in ("amax", "amin"):
        scatter = lax.scatter_max if how == "amax" else lax.scatter_min
        identity = lowest(x.dtype) if how == "amax" else highest(x.dtype)
    else:
        scatter, identity = (lax.scatter_mul, 1) if how == "prod" else (lax.scatter_add, 0)
    if not include_self:
        x = write(x, cast(identity, x.dtype), lax.scatter)
    result = write(x, source, scatter)
    if how == "mean":
        start = jnp.full(x.shape, include_self, np.int32)
        count = cast(jnp.maximum(write(start, cast(1, np.int32), lax.scatter_add), 1), x.dtype)
        result = result // count if x.dtype.kind in "iu" else result / count
    return cast(result, dtype)


@converter(aten.scatter_reduce.two)
def scatter_reduce(
    ctx: Context,
    x: Array,
    dim: int,
    index: Array,
    source: Any,
    how: str | None,
    *,
    include_self: bool = True,
) -> Array:
    if is_empty(index):
        return x
    target = at_least_1d(x)
    elements = Elements.at(ctx, target, axis_of(x, dim), index)
    if is_empty(x):
        return x
    how = {"add": "sum", "multiply": "prod"}.get(how or "", how)
    return _reduce(elements.write, target, cast(source, x.dtype), how, include_self).reshape(
        x.shape
    )


@converter(aten.scatter.src, aten.scatter.reduce)
@converter(aten.scatter.value, aten.scatter.value_reduce, dynamic=("value",))
def scatter(
    ctx: Context, x: Array, dim: int, index: Array, source: Any, *, reduce: str | None = None
) -> Array:
    return scatter_reduce(ctx, x, dim, index, source, reduce)


@converter(aten.scatter_add.default)
def scatter_add(ctx: Context, x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter_reduce(ctx, x, dim, index, source, "sum")


@converter(aten.index_reduce.default)
def index_reduce(
    ctx: Context, x: Array, dim: int, index: Array, source: Array, how: str, *, include_self: bool
) -> Array:
    slices = slices_along(ctx, x, dim, index)
    return _reduce(slices.write, at_least_1d(x), source, how, include_self).reshape(x.shape)
