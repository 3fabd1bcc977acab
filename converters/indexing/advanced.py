"""Reading and writing whole slices at positions that tensors give."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.arrays import at_least_1d, axis_of, broadcast, full, is_empty, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.elementwise.arithmetic import plus, times
from torch2xla.converters.registry import aten, converter
from torch2xla.graph.spec import Size, TensorSpec

OUT_OF_RANGE = "index out of range in self"


def out_of_bounds(axis: int, size: Size) -> str:
    return f"index is out of bounds for dimension {axis} with size {size}"


def checked(
    ctx: Context,
    index: Array,
    size: Size,
    message: str,
    error: type[Exception] = IndexError,
    wrap: bool = False,
) -> Array:
    """`index`, checked to lie within `size`. With `wrap`, negative ones count from the end."""
    size = cast(size, index.dtype)
    if wrap:
        index = where(index < 0, index + size, index)
    ctx.check((index >= 0) & (index < size), error, message, asserts=True)
    return index


@dataclass(frozen=True)
class Slices:
    """The slices of an array that one index per axis in `axes` picks out."""

    source_shape: tuple[Size, ...]
    axes: tuple[int, ...]
    indices: Array  # its last dimension runs over `axes`

    @classmethod
    def at(cls, x: Any, indices: dict[int, Array]) -> Slices:
        shape = lax.broadcast_shapes(*(index.shape for index in indices.values()))
        dtype = np.result_type(*(index.dtype for index in indices.values()))
        columns = [broadcast(cast(index, dtype), shape) for index in indices.values()]
        columns = [lax.expand_dims(column, [-1]) for column in columns]
        return cls(x.shape, tuple(indices), lax.concatenate(columns, len(shape)))

    @property
    def _first(self) -> int:
        # The index's dimensions replace the indexed ones if those are adjacent, or else lead.
        return self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    @property
    def shape(self) -> tuple[Size, ...]:
        kept = [size for axis, size in enumerate(self.source_shape) if axis not in self.axes]
        return (*kept[: self._first], *self.indices.shape[:-1], *kept[self._first :])

    @property
    def _window_dims(self) -> tuple[int, ...]:
        after = self._first + self.indices.ndim - 1
        return (*range(self._first), *range(after, len(self.shape)))

    def read(self, x: Array) -> Array:
        if is_empty(x) or is_empty(self):
            return jnp.zeros(self.shape, x.dtype)
        numbers = lax.GatherDimensionNumbers(self._window_dims, self.axes, self.axes)
        sizes = [1 if axis in self.axes else size for axis, size in enumerate(x.shape)]
        # XLA clamps whatever it is promised, so a bad index is still safe.
        return lax.gather(x, self.indices, numbers, sizes, mode="promise_in_bounds")

    def write(self, x: Array, values: Array, scatter: Callable[..., Array] = lax.scatter) -> Array:
        if is_empty(x) or is_empty(self):
            return x
        slices, values = self, broadcast(values, self.shape)
        if self.indices.size == len(self.axes):
            slices, values = self._with_spare(values)
        numbers = lax.ScatterDimensionNumbers(slices._window_dims, self.axes, self.axes)
        return scatter(x, slices.indices, values, numbers, mode="drop")

    def _with_spare(self, values: Array) -> tuple[Slices, Array]:
        """This one slice, and a second that is out of range and so dropped.

        XLA turns a scatter of one slice into a dynamic_update_slice. On the CPU it fuses that with
        its neighbours, and then either copies the whole array for each reader or reads elements
        that it has just written (openxla/xla issue 49176). A true scatter is done in place.
        """
        one = replace(self, indices=self.indices.reshape(1, -1))
        two = replace(self, indices=jnp.concatenate([one.indices, full(one.indices, -1)]))
        return two, broadcast(values.reshape(one.shape), two.shape)

    def add(self, x: Array, values: Array) -> Array:
        if x.dtype == np.bool_:
            return self.write(x, values, lax.scatter_max)
        return cast(self.write(widen(x), widen(values), lax.scatter_add), x.dtype)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8, np.bool_, np.uint8)


def _advanced(ctx: Context, x: Array, indices: Sequence[Array | None]) -> Slices:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if 0 not in lax.broadcast_shapes(*(index.shape for index in given.values())):
        for axis, index in given.items():
            size = x.shape[axis]
            given[axis] = checked(ctx, index, size, out_of_bounds(axis, size), wrap=True)
    return Slices.at(x, given)


def _masked_read(ctx: Context, x: TensorSpec, indices: Sequence[Any]) -> str | None:
    return "a mask makes its size depend on data" if any(map(_is_mask, indices)) else None


@converter(aten.index.Tensor, aten._unsafe_index.Tensor, rejects=_masked_read)
def index(ctx: Context, x: Array, indices: Sequence[Array | None]) -> Array:
    return _advanced(ctx, x, indices).read(x)


def _mixed_mask(
    ctx: Context, x: TensorSpec, indices: Sequence[Any], *_: Any, **__: Any
) -> str | None:
    given = [index for index in indices if index is not None]
    if len(given) > 1 and any(map(_is_mask, given)):
        return "a mask among other indices makes their size depend on data"
    return None


@converter(aten.index_put.default, aten._unsafe_index_put.default, rejects=_mixed_mask)
@converter(aten._index_put_impl.default, rejects=_mixed_mask)
def index_put(
    ctx: Context,
    x: Array,
    indices: Sequence[Array | None],
    values: Array,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Array:
    values = cast(values, x.dtype)
    for axis, mask in enumerate(indices):
        if mask is not None and _is_mask(mask):
            return _put_masked(ctx, x, axis, cast(mask, np.bool_), values, accumulate)
    slices = _advanced(ctx, x, indices)
    values = _at_rank(values, len(slices.shape))
    return slices.add(x, values) if accumulate else slices.write(x, values)


def _at_rank(values: Array, rank: int) -> Array:
    return values.reshape(((1,) * rank + values.shape)[values.ndim :])


def _put_masked(
    ctx: Context, x: Array, axis: int, mask: Array, values: Array, accumulate: bool
) -> Array:
    flat = x.reshape(*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])
    mask, values = mask.reshape(-1), _at_rank(values, flat.ndim)
    if values.shape[axis] != 1:
        message = "shape mismatch: value tensor cannot be broadcast to indexing result"
        ctx.check(mask.sum() == values.shape[axis], RuntimeError, message)
        values = Slices.at(values, {axis: jnp.cumsum(mask) - 1}).read(values)
    mask = mask.reshape(mask.size, *[1] * (flat.ndim - axis - 1))
    return where(mask, plus(flat, values) if accumulate else values, flat).reshape(x.shape)


def slices_along(
    ctx: Context, x: Array, dim: int, index: Array, message: str = OUT_OF_RANGE
) -> Slices:
    x, axis = at_least_1d(x), axis_of(x, dim)
    return Slices.at(x, {axis: checked(ctx, index.reshape(-1), x.shape[axis], message)})


@converter(aten.index_select.default)
def index_select(ctx: Context, x: Array, dim: int, index: Array) -> Array:
    return slices_along(ctx, x, dim, index).read(at_least_1d(x)).reshape(ctx.out.shape)


@converter(aten.index_copy.default)
def index_copy(ctx: Context, x: Array, dim: int, index: Array, source: Array) -> Array:
    axis = axis_of(x, dim)
    message = f"index_copy_(): {out_of_bounds(axis, at_least_1d(x).shape[axis])}"
    return slices_along(ctx, x, dim, index, message).write(at_least_1d(x), source).reshape(x.shape)


@converter(aten.index_add.default, dynamic=("alpha",))
def index_add(
    ctx: Context, x: Array, dim: int, index: Array, source: Array, *, alpha: Any = None
) -> Array:
    source = source if alpha is None else times(source, cast(alpha, source.dtype))
    return slices_along(ctx, x, dim, index).add(at_least_1d(x), source).reshape(x.shape)


@converter(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, dynamic=("value",))
def index_fill(ctx: Context, x: Array, dim: int, index: Array, value: Any) -> Array:
    slices = _advanced(ctx, at_least_1d(x), [None] * axis_of(x, dim) + [index])
    return slices.write(at_least_1d(x), cast(value, x.dtype)).reshape(x.shape)


def _flat(ctx: Context, x: Array, index: Array) -> Slices:
    message = f"out of range: tried to access an index on a tensor of {x.size} elements."
    return Slices.at(x, {0: checked(ctx, index, x.size, message, wrap=True)})


@converter(aten.take.default)
def take(ctx: Context, x: Array, index: Array) -> Array:
    return _flat(ctx, x.ravel(), index).read(x.ravel())


@converter(aten.put.default)
def put(ctx: Context, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    slices = _flat(ctx, x.ravel(), index.ravel())
    return (slices.add if accumulate else slices.write)(x.ravel(), source.ravel()).reshape(x.shape)


@converter(aten.masked_scatter.default)
def masked_scatter(ctx: Context, x: Array, mask: Array, source: Array) -> Array:
    mask, source = broadcast(mask, ctx.out.shape), source.ravel()
    message = "Number of elements of source < number of ones in mask"
    ctx.check(mask.sum() <= ctx.real.count(source.shape, [0]), RuntimeError, message, asserts=True)
    taken = Slices.at(source, {0: jnp.cumsum(mask) - 1}).read(source)
    return where(mask, taken.reshape(mask.shape), x)


@converter(aten.masked_scatter_backward.default)
def masked_scatter_backward(ctx: Context, grad: Array, mask: Array, sizes: Any) -> Array:
    mask, size = broadcast(mask, grad.shape).ravel(), math.prod(ctx.out.shape)
    blank = full(ctx.out, 0).ravel()
    slices = Slices.at(blank, {0: where(mask, jnp.cumsum(mask) - 1, cast(size, jnp.int32))})
    return slices.write(blank, grad.ravel()).reshape(ctx.out.shape)
