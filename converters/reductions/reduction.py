"""Reductions over dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import at_least_1d, axes_of, axis_of, index_dtype, is_empty, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, is_complex, widen, widened
from torch2xla.converters.elementwise.arithmetic import divide
from torch2xla.converters.elementwise.unary import absolute, unary
from torch2xla.converters.registry import aten, converter, prims
from torch2xla.converters.sums import folded, summed

Dims = int | Sequence[int] | None


def reduce_max(x: Array, axes: Sequence[int]) -> Array:
    return (lax.reduce_or if x.dtype == np.bool_ else lax.reduce_max)(x, axes)


def reduce_min(x: Array, axes: Sequence[int]) -> Array:
    return (lax.reduce_and if x.dtype == np.bool_ else lax.reduce_min)(x, axes)


def _peak(ctx: Context, x: Array, dims: Dims, combine: Any, finish: Any) -> Array:
    # Folding would share a gradient unevenly among ties, where JAX takes it.
    if not ctx.target.is_one_cpu or x.dtype != np.float32:
        return finish(x, axes_of(x, dims))
    return folded(ctx, x, axes_of(x, dims), combine, finish)


def _as(out: Any, x: Array) -> Array:
    """x in the result's dtype and shape, which puts back the dimensions that `keepdim` keeps."""
    return lax.reshape(cast(x, out.dtype), out.shape)


def _mean(ctx: Context, x: Array, axes: Sequence[int]) -> Array:
    count = cast(ctx.real.count(x.shape, axes), x.dtype)
    return divide(summed(ctx, ctx.real.only(x, axes), axes), count)


def _accumulated(ctx: Context, x: Array) -> Array:
    return widen(cast(x, ctx.out.dtype))


@converter(aten.sum.default, aten.sum.dim_IntList)
def sum_(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    x = _accumulated(ctx, x)
    reduce = lax.reduce_or if x.dtype == np.bool_ else partial(summed, ctx)
    return _as(ctx.out, reduce(x, axes_of(x, dims)))


@converter(aten.nansum.default)
def nansum(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return sum_(ctx, where(x != x, 0, x), dims)


@converter(aten.prod.default, aten.prod.dim_int)
def prod(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    x = _accumulated(ctx, x)
    reduce = lax.reduce_and if x.dtype == np.bool_ else lax.reduce_prod
    return _as(ctx.out, reduce(x, axes_of(x, dims)))


@converter(aten.mean.default, aten.mean.dim)
def mean(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _as(ctx.out, _mean(ctx, cast(x, widened(ctx.out.dtype)), axes_of(x, dims)))


@converter(aten.amax.default, aten.max.default)
def amax(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _as(ctx.out, _peak(ctx, x, dims, lax.max, reduce_max))


@converter(aten.amin.default, aten.min.default)
def amin(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _as(ctx.out, _peak(ctx, x, dims, lax.min, reduce_min))


@converter(aten.aminmax.default)
def aminmax(ctx: Context, x: Array, *, dim: Dims = None, keepdim: bool = False) -> list[Array]:
    ways = (lax.min, reduce_min), (lax.max, reduce_max)
    return [_as(ctx.out[0], _peak(ctx, x, dim, *way)) for way in ways]


def _truth(reduce: Callable[..., Array], op: Any) -> None:
    @converter(op.default, op.dim, op.dims)
    def apply(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        # Unlike the other reductions, these take an empty list to mean no dimension.
        axes = () if dims in ([], ()) else axes_of(x, dims)
        return _as(ctx.out, reduce(cast(x, np.bool_), axes))


_truth(lax.reduce_or, aten.any)
_truth(lax.reduce_and, aten.all)


def _primitive(op: Any, reduce: Callable[..., Array]) -> None:
    @converter(op.default)
    def apply(ctx: Context, x: Array, dims: Sequence[int], **_: Any) -> Array:
        return reduce(ctx, x, dims) if dims else _as(ctx.out, x)


for _op, _reduce in ((prims.sum, sum_), (prims.prod, prod), (prims.amax, amax), (prims.amin, amin)):
    _primitive(_op, _reduce)


@converter(prims.xor_sum.default)
def xor_sum(ctx: Context, x: Array, dims: Sequence[int], **_: Any) -> Array:
    return _as(ctx.out, lax.reduce_xor(x, tuple(dims)))


def _extreme(locate: Callable[..., Array], index_op: Any, pair_op: Any) -> None:
    def position(x: Array, axis: int) -> Array:
        return locate(x, axis, index_dtype(x.shape[axis]))

    @converter(index_op)
    def index(ctx: Context, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        x = x.reshape(-1) if dim is None else at_least_1d(x)
        return _as(ctx.out, position(x, axis_of(x, dim or 0)))

    @converter(pair_op)
    def pair(ctx: Context, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        x, axis = at_least_1d(x), axis_of(x, dim)
        at = position(x, axis)
        # Reading the winner back gives it the whole gradient among ties, as torch does.
        value = jnp.take_along_axis(x, lax.expand_dims(at, [axis]), axis, mode="promise_in_bounds")
        return _as(ctx.out[0], value), _as(ctx.out[1], at)


_extreme(lax.argmax, aten.argmax.default, aten.max.dim)
_extreme(lax.argmin, aten.argmin.default, aten.min.dim)


def _squared_magnitude(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


def _unit(ctx: Context, x: Array, axes: Sequence[int]) -> Array:
    """A power of two near the largest entry, in units of which no square leaves float32's range.

    Eager gets that range by adding in float64, which a TPU lacks.
    """
    sizes = lax.abs(lax.stop_gradient(ctx.real.only(x, axes)))
    if sizes.dtype != np.float32 or is_empty(x):
        return cast(1, sizes.dtype)
    peak = lax.bitcast_convert_type(_peak(ctx, sizes, axes, lax.max, reduce_max), np.int32)
    exponent = lax.clamp(np.int32(1), peak >> 23 & 255, np.int32(253))
    return lax.bitcast_convert_type(exponent << 23, np.float32)


def _moments(ctx: Context, x: Array, dims: Dims, correction: Any, is_root: bool) -> list[Array]:
    """The variance or its root, and the mean."""
    x, axes = widen(x), axes_of(x, dims)
    unit = _unit(ctx, x, axes)
    x = x * (lax.expand_dims(1 / unit, axes) if unit.ndim else 1 / unit)
    centre = _mean(ctx, x, axes)
    gaps = ctx.real.only(x - lax.expand_dims(centre, axes), axes)
    squares = summed(ctx, _squared_magnitude(gaps), axes)
    count = cast(ctx.real.count(x.shape, axes), squares.dtype)
    variance = squares / jnp.maximum(count - (1 if correction is None else correction), 0)
    # The selection keeps XLA from squaring the unit, which could overflow.
    spread = lax.sqrt(variance) if is_root else where(variance == 0, variance, variance * unit)
    return [spread * unit, centre * unit]


def _spread(alone: Any, with_mean: Any, is_root: bool) -> None:
    @converter(alone.correction)
    def spread(ctx: Context, x: Array, dims: Dims, *, correction: Any, keepdim: bool) -> Array:
        return _as(ctx.out, _moments(ctx, x, dims, correction, is_root)[0])

    @converter(with_mean.correction)
    def both(ctx: Context, x: Array, dims: Dims, *, correction: Any, keepdim: bool) -> list[Array]:
        return list(map(_as, ctx.out, _moments(ctx, x, dims, correction, is_root)))


_spread(aten.var, aten.var_mean, is_root=False)
_spread(aten.std, aten.std_mean, is_root=True)


@converter(prims.var.default)
def primitive_var(ctx: Context, x: Array, dims: Dims, correction: Any = 1, **_: Any) -> Array:
    return _as(ctx.out, _moments(ctx, x, dims, correction, is_root=False)[0])


@converter(aten.linalg_vector_norm.default)
def vector_norm(ctx: Context, x: Array, order: float, dims: Dims, keepdim: bool) -> Array:
    axes, dtype = axes_of(x, dims), widened(ctx.out.dtype)
    x = cast(x, jnp.promote_types(x.dtype, dtype))
    if order == 0:
        return _as(ctx.out, summed(ctx, cast(x != 0, dtype), axes))
    if order == 1 or math.prod(x.shape[axis] for axis in axes) == 1:
        return _as(ctx.out, summed(ctx, absolute(x), axes))
    if math.isinf(order) and not is_empty(x):
        return _as(ctx.out, (reduce_max if order > 0 else reduce_min)(absolute(x), axes))
    if order == 2:
        squares = summed(ctx, _squared_magnitude(x), axes)
        # Under jax.grad, this gives a zero vector torch's zero gradient and not NaN.
        return _as(ctx.out, where(squares == 0, 0, lax.sqrt(where(squares == 0, 1, squares))))
    return _as(ctx.out, summed(ctx, absolute(x) ** order, axes) ** (1 / order))


@converter(aten.logsumexp.default, promote=True)
def logsumexp(ctx: Context, x: Array, dims: Dims, keepdim: bool = False) -> Array:
    axes = axes_of(x, dims)
    peak = lax.reduce_max(lax.stop_gradient(x.real), axes)
    peak = cast(where(lax.is_finite(peak), peak, 0), x.dtype)
    total = summed(ctx, lax.exp(x - lax.expand_dims(peak, axes)), axes)
    return _as(ctx.out, lax.log(total) + peak)


@converter(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(ctx: Context, x: Array, dims: Dims = None) -> Array:
    return sum_(ctx, cast(x, np.bool_), dims)


unary(jnp.all, aten._is_all_true.default, promote=False)
unary(jnp.any, aten._is_any_true.default, promote=False)
