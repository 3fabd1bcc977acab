"""Searches, histograms, and the fixed-size forms of ops whose size otherwise depends on data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import full, is_empty, positions, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, is_float, widen, widened
from torch2xla.converters.elementwise.arithmetic import divide
from torch2xla.converters.reductions.reduction import reduce_max, reduce_min
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.tensors.sequences import evenly_spaced


def _search(ctx: Context, table: Array, values: Array, right: bool) -> Array:
    if is_empty(table) or is_empty(values):
        return full(ctx.out, 0)
    # Comparing against a short table at once beats a loop of dependent gathers.
    short = isinstance(table.shape[-1], int) and table.shape[-1] <= 32
    method = "compare_all" if short else "scan"
    search = partial(jnp.searchsorted, side="right" if right else "left", method=method)
    for _ in range(table.ndim - 1):
        search = jax.vmap(search)  # type: ignore[assignment]
    return cast(search(table, values), ctx.out.dtype)


@converter(aten.searchsorted.Tensor, aten.searchsorted.Scalar, promote="operands", keep=("sorter",))
def searchsorted(
    ctx: Context,
    table: Array,
    values: Array,
    *,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Array | None,
) -> Array:
    if sorter is not None:
        inside = (sorter >= 0) & (sorter < table.shape[-1])
        ctx.check(inside, RuntimeError, "torch.searchsorted(): sorter index out of range")
        table = jnp.take_along_axis(table, sorter, -1)
    return _search(ctx, table, values, right or side == "right")


@converter(aten.bucketize.Tensor, aten.bucketize.Scalar, promote="operands")
def bucketize(ctx: Context, values: Array, table: Array, *, out_int32: bool, right: bool) -> Array:
    return _search(ctx, table, values, right)


@converter(
    aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor, promote="operands"
)
def isin(ctx: Context, x: Array, members: Array, *, assume_unique: bool, invert: bool) -> Array:
    short = not isinstance(members.size, int) or members.size <= 128
    return jnp.isin(x, members, invert=invert, method="compare_all" if short else "binary_search")


@converter(aten.nonzero_static.default)
def nonzero_static(ctx: Context, x: Array, *, size: Any, fill_value: int) -> Array:
    if is_empty(x) or is_empty(ctx.out):
        return full(ctx.out, fill_value)
    found = jnp.stack(jnp.nonzero(x, size=size), -1)
    real = positions(found.shape, 0) < jnp.count_nonzero(x)
    return where(real, cast(found, ctx.out.dtype), fill_value)


def _unknown_length(ctx: Context, repeats: Any, *, output_size: Any = None) -> str | None:
    return "without output_size, its size depends on data" if output_size is None else None


@converter(aten.repeat_interleave.Tensor, rejects=_unknown_length)
def repeat_interleave(ctx: Context, repeats: Array, *, output_size: Any) -> Array:
    ctx.check(repeats >= 0, RuntimeError, "repeats can not be negative", asserts=True)
    message = "allocated size does not match required size"
    ctx.check(repeats.sum() == output_size, RuntimeError, message, asserts=True)
    ends = jnp.zeros(output_size, ctx.out.dtype).at[jnp.cumsum(repeats)].add(1, mode="drop")
    return jnp.cumsum(ends, dtype=ctx.out.dtype)


def _bounds(ctx: Context, x: Array, given: Sequence[Any] | None, margin: float) -> list[Array]:
    """The outer edges of a histogram of the vector x, widened by `margin` if they coincide."""
    if given is not None or is_empty(x):
        low, high = (cast(edge, x.dtype) for edge in given or (0, 1))
    else:
        low, high = reduce_min(x, (0,)), reduce_max(x, (0,))
    finite = jnp.isfinite(low) & jnp.isfinite(high)
    ctx.check(finite, RuntimeError, "the range of the histogram is not finite")
    return [where(low == high, low - margin, low), where(low == high, high + margin, high)]


@converter(aten.histc.default)
def histc(ctx: Context, x: Array, bins: int, low: Any, high: Any) -> Array:
    x = widen(x.ravel()) if is_float(x.dtype) else cast(x.ravel(), np.float32)
    low, high = _bounds(ctx, x, None if low == high else (low, high), 1)
    at = jnp.minimum(cast(divide((x - low) * bins, high - low), np.int32), bins - 1)
    at = where((x >= low) & (x <= high), at, bins)
    return cast(jnp.zeros(bins, np.int32).at[at].add(1, mode="drop"), ctx.out.dtype)


def _edges(ctx: Context, points: Array, bins: Sequence[int], limits: Any) -> list[Array]:
    edges = []
    for d, count in enumerate(bins):
        low, high = _bounds(ctx, points[:, d], limits and limits[2 * d : 2 * d + 2], 0.5)
        edges.append(evenly_spaced(low, high, count + 1))
    return edges


def _count(points: Array, edges: Sequence[Array], weight: Array | None, density: bool) -> Array:
    bins = []
    for column, edge in zip(points.T, edges, strict=True):
        at = jnp.searchsorted(edge, column, side="right") - 1
        # The last bin includes its upper edge.
        bins.append(where(column == edge[-1], at - 1, at))
    counts = jnp.zeros([edge.size - 1 for edge in edges], widened(points.dtype))
    amounts = 1 if weight is None else widen(weight.ravel())
    counts = counts.at[tuple(bins)].add(amounts, mode="drop", wrap_negative_indices=False)
    if density:
        counts /= counts.sum() * math.prod(jnp.ix_(*map(jnp.diff, edges)))
    return cast(counts, points.dtype)


@converter(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def histogram(
    ctx: Context, x: Array, bins: Any, *, range: Any = None, weight: Array | None, density: bool
) -> tuple[Array, Array]:
    points = x.reshape(x.size, 1)
    edges = _edges(ctx, points, [bins], range) if isinstance(bins, int) else [bins]
    return _count(points, edges, weight, density), edges[0]


def _points(x: Array) -> Array:
    return lax.collapse(x, 0, x.ndim - 1)


@converter(aten._histogramdd_bin_edges.default)
def bin_edges(ctx: Context, x: Array, bins: Sequence[int], *, range: Any, **_: Any) -> list[Array]:
    return _edges(ctx, _points(x), bins, range)


@converter(aten._histogramdd_from_bin_cts.default, aten._histogramdd_from_bin_tensors.default)
def histogramdd(
    ctx: Context, x: Array, bins: Any, *, range: Any = None, weight: Array | None, density: bool
) -> Array:
    edges = bin_edges(ctx, x, bins, range=range) if isinstance(bins[0], int) else bins
    return _count(_points(x), edges, weight, density)
