"""Embedding bags, with backward."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.indexing.embedding import scaled_by_frequency
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.results import as_results

SUM, MEAN, MAX = range(3)


def _bag_of_each(indices: Array, offsets: Array) -> Array:
    starts = jnp.zeros(indices.shape, np.int32).at[offsets].add(1, mode="drop")
    return jnp.cumsum(starts, dtype=np.int32) - 1


def _rows(table: Array, indices: Array) -> Array:
    return widen(jnp.take(table, indices, 0, mode="fill", fill_value=0))


def _first_maximum(rows: Array, segments: Array, count: Any) -> Array:
    """For each bag and column, the position of the row that wins; past the end for none."""
    size = rows.shape[0]
    positions = jnp.arange(size, dtype=np.int32)
    first = jax.ops.segment_min(positions, segments, count)
    # torch starts from a bag's first row and compares with >, so only there can NaN win.
    is_first = (positions == jnp.take(first, segments, mode="clip"))[:, None]
    keys = jnp.where(jnp.isnan(rows), jnp.where(is_first, np.inf, -np.inf), rows)
    best = jax.ops.segment_max(jax.lax.stop_gradient(keys), segments, count)
    winners = jnp.where(keys == jnp.take(best, segments, 0, mode="clip"), positions[:, None], size)
    return jax.ops.segment_min(winners, segments, count)


@converter(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    ctx: Context,
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: int,
) -> tuple[Array, ...]:
    count, size = ctx.out[0].shape[0], indices.shape[0]
    in_range = (indices >= 0) & (indices < weight.shape[0])
    message = "embedding_bag: an index is out of the range of the weight"
    ctx.check(in_range, RuntimeError, message, asserts=True)
    ctx.check(offsets[:1] == 0, RuntimeError, "embedding_bag: offsets[0] has to be 0", asserts=True)
    message = "embedding_bag: offsets[-1] can not be greater than the input's length"
    ctx.check(offsets <= ctx.real.count([size], [0]), RuntimeError, message, asserts=True)
    if size == 0 or count == 0:
        return as_results(ctx, [])

    bags = _bag_of_each(indices, offsets)
    segments = jnp.where(indices == padding_idx, count, bags)  # out of range, so dropped
    segments = ctx.real.only(segments, [0], count)
    sizes = jax.ops.segment_sum(jnp.ones_like(bags), segments, ctx.out[2].shape[0])
    sizes = sizes.at[count:].set(0)
    rows, winners = _rows(weight, indices), None
    if scale_grad_by_freq:
        rows = scaled_by_frequency(rows, indices, weight.shape[0])
    if mode == MAX:
        positions = _first_maximum(rows, segments, count)
        out = jnp.take_along_axis(rows, positions, 0, mode="fill", fill_value=0)
        winners = jnp.take(indices, positions, mode="fill", fill_value=0)
    else:
        if per_sample_weights is not None:
            rows *= widen(per_sample_weights)[:, None]
        out = jax.ops.segment_sum(rows, segments, count)
        if mode == MEAN:
            out /= cast(jnp.maximum(sizes[:count, None], 1), out.dtype)
    return as_results(ctx, [out, bags, sizes, winners])


@converter(aten._embedding_bag_dense_backward.default)
def embedding_bag_dense_backward(
    ctx: Context,
    grad: Array,
    indices: Array,
    bags: Array,
    sizes: Array,
    winners: Array,
    num_weights: Any,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Array | None,
    padding_idx: int,
) -> Array:
    grad = widen(grad)
    total = jnp.zeros(ctx.out.shape, grad.dtype)
    if 0 in (indices.size, grad.size):
        return cast(total, ctx.out.dtype)
    sizes = sizes[: grad.shape[0], None]
    if mode == MAX:
        total = total.at[winners, jnp.arange(grad.shape[1])].add(jnp.where(sizes > 0, grad, 0))
        return cast(total, ctx.out.dtype)
    rows = _rows(grad / cast(jnp.maximum(sizes, 1), grad.dtype) if mode == MEAN else grad, bags)
    if per_sample_weights is not None:
        rows *= widen(per_sample_weights)[:, None]
    if scale_grad_by_freq:
        counts = jnp.zeros(num_weights, np.int32).at[indices].add(1)
        rows /= cast(counts[indices], rows.dtype)[:, None]
    rows = jnp.where((indices == padding_idx)[:, None], 0, rows)
    return cast(total.at[indices].add(ctx.real.only(rows, [0])), ctx.out.dtype)


def _sparse(ctx: Context, *args: Any) -> str | None:
    return "its gradient is a sparse tensor" if args[9] else None


@converter(aten._embedding_bag_backward.default, rejects=_sparse)
def embedding_bag_backward(
    ctx: Context,
    grad: Array,
    indices: Array,
    offsets: Array,
    bags: Array,
    sizes: Array,
    winners: Array,
    num_weights: Any,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Array | None,
    padding_idx: int,
) -> Array:
    # On its fast path the forward op returns no bag numbers.
    bags = _bag_of_each(indices, offsets)
    settings = num_weights, scale_grad_by_freq, mode, per_sample_weights, padding_idx
    return embedding_bag_dense_backward(ctx, grad, indices, bags, sizes, winners, *settings)


@converter(aten._embedding_bag_per_sample_weights_backward.default)
def per_sample_weights_backward(
    ctx: Context,
    grad: Array,
    weight: Array,
    indices: Array,
    offsets: Array,
    bags: Array,
    mode: int,
    padding_idx: int,
) -> Array:
    if 0 in (indices.size, grad.size):
        return jnp.zeros(ctx.out.shape, ctx.out.dtype)
    products = (_rows(grad, _bag_of_each(indices, offsets)) * _rows(weight, indices)).sum(1)
    return cast(jnp.where(indices == padding_idx, 0, products), ctx.out.dtype)
