"""Max pooling: sliding, adaptive and fractional, with backward, and unpooling.

Each form pools one axis at a time, from the last. That keeps torch's choice among equals: the
first maximum in row-major order, or the last NaN. Values never depend on the indices, so XLA drops
the indices where nothing reads them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, is_float, widen
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.spatial.windows import (
    MAX_UNROLLED_TAPS,
    Window,
    adaptive_windows,
    from_axis,
    per_axis,
    sliding_windows,
    spatial_rank,
)

Ints = Sequence[int]


def _best_of_stack(
    values: Array, labels: Array, axis: int, first: Array | None = None
) -> tuple[Array, Array]:
    """The maximum along an axis, at or after `first`, and the label beside it."""
    # argmax, unlike XLA's max, always sees NaN; but it takes the first, and torch the last.
    best = lax.argmax(values, axis, np.int32)
    if is_float(values.dtype):
        taps = lax.broadcasted_iota(np.int32, values.shape, axis)
        last_nan = jnp.where(jnp.isnan(values), taps, -1).max(axis)
        best = jnp.where(last_nan >= 0, last_nan, best)
    best = jnp.expand_dims(best if first is None else jnp.maximum(best, first), axis)
    value, label = (jnp.take_along_axis(a, best, axis, mode="clip") for a in (values, labels))
    return value.squeeze(axis), label.squeeze(axis)


def _pool_axis(
    x: Array, tap: Array, window: Window, radix: int, skips_padding: bool
) -> tuple[Array, Array]:
    """Pools one axis, and adds the winning tap's number times `radix` to `tap`."""
    lowest = -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    first = None
    if skips_padding and window.padding:
        first = from_axis(-(window.starts() // window.dilation), window.axis, x.ndim)
    if window.taps > MAX_UNROLLED_TAPS:
        numbers = from_axis(lax.iota(np.int32, window.taps) * radix, window.axis + 1, x.ndim + 1)
        stacked = window.stacked(tap, 0) + numbers
        return _best_of_stack(window.stacked(x, lowest), stacked, window.axis + 1, first)
    values, labels = window.shifted(x, lowest), window.shifted(tap, 0)
    x, tap = values[0], labels[0]
    for i in range(1, window.taps):
        # Selecting, unlike lax.max, gives a tie's whole gradient to one element under jax.grad.
        wins = lax.gt(values[i], x) | lax.ne(values[i], values[i])
        wins = wins if first is None else wins | (first == i)
        x, tap = lax.select(wins, values[i], x), lax.select(wins, labels[i] + i * radix, tap)
    return x, tap


def _max_pool(
    x: Array, windows: Sequence[Window], index_dtype: Any, skips_padding: bool = False
) -> tuple[Array, Array]:
    tap, radix = lax.full(x.shape, 0, np.int32), 1
    for window in reversed(windows):
        x, tap = _pool_axis(x, tap, window, radix, skips_padding)
        radix *= window.taps
    index = lax.full(x.shape, 0, index_dtype)
    for window in windows:
        radix //= window.taps
        step = lax.rem(lax.div(tap, np.int32(radix)), np.int32(window.taps))
        start = from_axis(window.starts(), window.axis, x.ndim)
        # Padding wins only a window that is all -inf, for which torch names the first element.
        position = jnp.maximum(start + step * window.dilation, start % window.dilation)
        index = index * window.size + position.astype(index_dtype)
    return x, index


@converter(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def max_pool(
    ctx: Context,
    x: Array,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
) -> tuple[Array, Array]:
    out, index = ctx.out
    rank = spatial_rank(ctx)
    windows = sliding_windows(rank, x.shape, out.shape, kernel_size, stride, padding, dilation)
    # Where JAX may differentiate this, padding that won a window of -inf would take its gradient.
    is_ours = ctx.target.is_one_cpu or ctx.target.generation > 0
    return _max_pool(x, windows, index.dtype, skips_padding=not is_ours)


def _per_plane(fn: Any, leading: int) -> Any:
    for _ in range(leading):
        fn = jax.vmap(fn)
    return fn


def _scatter_planes(
    values: Array, indices: Array, shape: Sequence[Any], rank: int, add: bool
) -> Array:
    """Puts values into zeros of `shape`, at flat positions within its last `rank` axes."""
    size = math.prod(shape[-rank:])

    def plane(values: Array, indices: Array) -> Array:
        slots = jnp.zeros(size, values.dtype).at[indices.ravel().astype(np.int32)]
        return (slots.add if add else slots.set)(values.ravel(), wrap_negative_indices=False)

    return _per_plane(plane, len(shape) - rank)(values, indices).reshape(shape)


def _flat_positions(windows: Sequence[Window], taps: Sequence[int], ndim: int) -> Array:
    position: Any = 0
    for window, tap in zip(windows, taps, strict=True):
        position = position * window.size + from_axis(
            window.starts() + tap * window.dilation, window.axis, ndim
        )
    return position


@converter(
    aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default
)
def max_pool_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: Array,
) -> Array:
    rank = spatial_rank(ctx)
    windows = sliding_windows(rank, x.shape, grad.shape, kernel_size, stride, padding, dilation)
    grad = widen(grad)
    if ctx.platform != "tpu" or math.prod(w.taps for w in windows) > 2 * MAX_UNROLLED_TAPS:
        return cast(_scatter_planes(grad, indices, x.shape, rank, add=True), x.dtype)
    # A TPU scatters one element at a time, so there each tap is masked and moved as a whole.
    terms = []
    for taps in itertools.product(*(range(w.taps) for w in windows)):
        term = jnp.where(indices == _flat_positions(windows, taps, x.ndim), grad, 0)
        for window, tap in zip(windows, taps, strict=True):
            term = window.placed(term, tap)
        terms.append(term)
    return cast(reduce(lax.add, terms), x.dtype)


def _flat_index(shape: Sequence[Any], rank: int, dtype: Any) -> Array:
    flat = lax.iota(dtype, math.prod(shape[-rank:]))
    return jnp.broadcast_to(flat.reshape(shape[-rank:]), shape)


def _pool_gathered(x: Array, index: Array, positions: Any, axis: int) -> tuple[Array, Array]:
    values, labels = (jnp.take(a, positions, axis, mode="clip") for a in (x, index))
    return _best_of_stack(values, labels, axis + 1)


def _adaptive_positions(ctx: Context, shape: Ints, axis: int, count: int) -> Any:
    if axis not in ctx.real.axes:
        return adaptive_windows(shape[axis], count)[0]
    size, cell = cast(ctx.real.count(shape, [axis]), np.int32), lax.iota(np.int32, count)[:, None]
    taps = lax.iota(np.int32, -(-shape[axis] // count) + 1)
    return jnp.minimum(cell * size // count + taps, ((cell + 1) * size - 1) // count)


@converter(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(ctx: Context, x: Array, output_size: Ints) -> tuple[Array, Array]:
    (out, index_spec), rank = ctx.out, spatial_rank(ctx)
    if 0 in out.shape:
        return jnp.zeros(out.shape, out.dtype), jnp.zeros(out.shape, index_spec.dtype)
    sizes = list(zip(x.shape[-rank:], out.shape[-rank:], strict=True))
    if not ctx.real.axes and all(size % count == 0 for size, count in sizes):
        kernel = [size // count for size, count in sizes]
        if all(isinstance(k, int) for k in kernel):
            windows = sliding_windows(rank, x.shape, out.shape, kernel, kernel, 0)
            return _max_pool(x, windows, index_spec.dtype)
    index = _flat_index(x.shape, rank, index_spec.dtype)
    for axis in reversed(range(x.ndim - rank, x.ndim)):
        if out.shape[axis] == 1:
            x, index = (jnp.expand_dims(a, axis) for a in _best_of_stack(x, index, axis))
        else:
            positions = _adaptive_positions(ctx, x.shape, axis, out.shape[axis])
            x, index = _pool_gathered(x, index, positions.astype(np.int32), axis)
    return x, index


@converter(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(
    ctx: Context, x: Array, kernel_size: Ints, output_size: Ints, random_samples: Array
) -> tuple[Array, Array]:
    (out, index_spec), rank = ctx.out, spatial_rank(ctx)
    leading = x.shape[:-rank]
    samples = random_samples[: leading[0]] if len(leading) == 2 else random_samples[0]
    # torch orders the samples width first in two dimensions, and depth first in three.
    samples = samples[..., ::-1] if rank == 2 else samples
    plane = partial(
        _fractional_plane, per_axis(kernel_size, rank), out.shape[-rank:], index_spec.dtype
    )
    return _per_plane(plane, len(leading))(x, samples)


def _fractional_plane(
    kernel: Ints, counts: Ints, index_dtype: Any, x: Array, samples: Array
) -> tuple[Array, Array]:
    index = _flat_index(x.shape, x.ndim, index_dtype)
    for axis in reversed(range(x.ndim)):
        last, count, sample = x.shape[axis] - kernel[axis], counts[axis], samples[axis]
        step = np.asarray(last / max(count - 1, 1)).astype(sample.dtype)
        moved = (jnp.arange(count - 1, dtype=sample.dtype) + sample) * step
        starts = moved.astype(np.int32) - (sample * step).astype(np.int32)
        starts = jnp.append(starts, np.int32(last))
        positions = starts[:, None] + np.arange(kernel[axis], dtype=np.int32)
        x, index = _pool_gathered(x, index, positions, axis)
    return x, index


@converter(
    aten.adaptive_max_pool2d_backward.default,
    aten.adaptive_max_pool3d_backward.default,
    aten.fractional_max_pool2d_backward.default,
    aten.fractional_max_pool3d_backward.default,
)
def indexed_pool_backward(ctx: Context, grad: Array, x: Array, *rest: Any) -> Array:
    summed = _scatter_planes(widen(grad), rest[-1], x.shape, spatial_rank(ctx), add=True)
    return cast(summed, x.dtype)


@converter(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(ctx: Context, x: Array, indices: Array, output_size: Ints, *_: Any) -> Array:
    ok = (indices >= 0) & (indices < math.prod(output_size))
    ctx.check(ok, RuntimeError, "Found an invalid max index", asserts=True)
    return _scatter_planes(x, indices, ctx.out.shape, spatial_rank(ctx), add=False)
