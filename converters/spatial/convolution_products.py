"""Convolution on the CPU, as matrix products and shifted multiplies.

XLA's own CPU convolution wants channels last, so it transposes every weight on every call, and its
depthwise form is very slow. Here weights stay as torch stores them, and activations are arranged
(channel, batch, *space), which for one image is torch's order too. Every function is linear in
each operand, so gradients are their transposes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.spatial.windows import Window, pad_axis

# Longer kernels would unroll into too many slices.
MAX_TAPS_PER_AXIS = 11
MAX_DEPTHWISE_TAPS = 49
# Larger patches cost more in fresh memory than the loop over parts of the batch does.
PATCH_BYTES = 16 * 2**20
# A loop copies each part in and out. More parts than this are still a loop, to compile quickly.
MAX_UNROLLED_CHUNKS = 8


def can_multiply(x_shape: Sequence[Any], weight: Array, windows: Sequence[Window]) -> bool:
    if not all(isinstance(size, int) for size in x_shape[1:]):
        return False
    if is_depthwise(x_shape, weight):
        return math.prod(weight.shape[2:]) <= MAX_DEPTHWISE_TAPS
    return all(window.tiles or window.taps <= MAX_TAPS_PER_AXIS for window in windows)


def correlate(x: Array, weight: Array, windows: Sequence[Window]) -> Array:
    if is_depthwise(x.shape, weight):
        return _swap(_depthwise(_swap(x), weight, windows))
    return _in_chunks(lambda part: _product(part, weight, windows), x, _chunks(x, windows))


def input_gradient(grad: Array, weight: Array, windows: Sequence[Window], shape: Any) -> Array:
    def for_part(part: Array) -> Array:
        like = jax.ShapeDtypeStruct((part.shape[0], *shape[1:]), grad.dtype)
        return jax.linear_transpose(lambda x: correlate(x, weight, windows), like)(part)[0]

    if is_depthwise(shape, weight):
        return for_part(grad)
    if _repays_flipping(weight, windows, shape):
        flipped = lax.rev(_swap(weight), range(2, weight.ndim))
        return correlate(grad, flipped, [backwards(window) for window in windows])
    return _in_chunks(for_part, grad, _chunks(jax.ShapeDtypeStruct(shape, grad.dtype), windows))


def _repays_flipping(weight: Array, windows: Sequence[Window], shape: Any) -> bool:
    """Whether copying the weight costs less than adding up the gradients of the patches."""
    positions = math.prod((shape[0], *shape[2:]))
    slides = all(w.stride == 1 and 1 < w.taps <= MAX_TAPS_PER_AXIS for w in windows)
    is_plain = weight.shape[1] == shape[1] and isinstance(positions, int)
    return slides and is_plain and positions >= weight.shape[0]


def backwards(window: Window) -> Window:
    padding = window.dilation * (window.taps - 1) - window.padding
    return replace(window, size=window.count, count=window.size, padding=padding)


def weight_gradient(x: Array, grad: Array, weight: Array, windows: Sequence[Window]) -> Array:
    def for_part(x: Array, grad: Array) -> Array:
        positions = math.prod((grad.shape[0], *grad.shape[2:]))
        is_plain = weight.shape[1] == x.shape[1] > 1 and isinstance(positions, int)
        if not is_plain or positions < 2 * weight.shape[0]:
            return jax.linear_transpose(lambda w: correlate(x, w, windows), weight)(grad)[0]
        # XLA repacks the right operand. Transposing a small result is cheaper than packing patches.
        patches = _patches(_swap(x), windows).reshape(-1, positions)
        columns = lax.dot(patches, _swap(grad).reshape(-1, positions).T)
        return lax.optimization_barrier(columns).T.reshape(weight.shape)

    chunks = 1 if is_depthwise(x.shape, weight) else _chunks(x, windows)
    if chunks <= MAX_UNROLLED_CHUNKS:
        return reduce(lax.add, map(for_part, _parts(x, chunks), _parts(grad, chunks)))
    parts = _split(x, chunks), _split(grad, chunks)
    return lax.scan(lambda total, p: (total + for_part(*p), None), jnp.zeros_like(weight), parts)[0]


def is_depthwise(x_shape: Sequence[Any], weight: Array) -> bool:
    return weight.shape[1] == 1 and weight.shape[0] == x_shape[1]


def _swap(x: Array) -> Array:
    return lax.transpose(x, (1, 0, *range(2, x.ndim)))


def _chunks(x: Any, windows: Sequence[Window]) -> int:
    """Into how many equal parts to cut the batch."""
    batch = x.shape[0]
    # A 1x1 kernel makes no patches, and whole it needs no transposes between layers.
    if not isinstance(batch, int) or all(window.taps == 1 for window in windows):
        return 1
    each = x.shape[1] * x.dtype.itemsize * math.prod(w.taps * w.count for w in windows)
    fitting = (n for n in range(1, batch) if batch % n == 0 and batch // n * each <= PATCH_BYTES)
    return next(fitting, batch)


def _split(x: Array, chunks: int) -> Array:
    return x.reshape(chunks, x.shape[0] // chunks, *x.shape[1:])


def _parts(x: Array, chunks: int) -> list[Array]:
    return [x] if chunks == 1 else jnp.split(x, chunks)


def _in_chunks(fn: Callable[[Array], Array], x: Array, chunks: int) -> Array:
    if chunks <= MAX_UNROLLED_CHUNKS:
        return _swap(lax.concatenate([_swap(fn(part)) for part in _parts(x, chunks)], 1))
    parts = lax.map(fn, _split(x, chunks))
    return parts.reshape(x.shape[0], *parts.shape[2:])


def _product(x: Array, weight: Array, windows: Sequence[Window]) -> Array:
    groups, depth = x.shape[1] // weight.shape[1], math.prod(weight.shape[1:])
    patches = _patches(_swap(x), windows)
    shape = (weight.shape[0], x.shape[0], *(window.count for window in windows))
    positions = math.prod(shape[1:])
    if groups == 1:
        y = lax.dot(weight.reshape(shape[0], depth), patches.reshape(depth, positions))
    else:
        rows = weight.reshape(groups, shape[0] // groups, depth)
        y = lax.batch_matmul(rows, patches.reshape(groups, depth, positions))
    return _swap(y.reshape(shape))


def _patches(x: Array, windows: Sequence[Window]) -> Array:
    """(channel, batch, *space) as (channel, *taps, batch, *windows), one axis at a time."""
    for done, window in enumerate(reversed(windows)):
        axis = window.axis + done
        x = pad_axis(x, axis, window.padding, window.overhang)
        if window.tiles:
            x = x.reshape(*x.shape[:axis], window.count, window.taps, *x.shape[axis + 1 :])
            x = jnp.moveaxis(x, axis + 1, 1)
        else:
            x = lax.expand_dims(x, (1,))
            x = lax.concatenate([tap(x, axis + 1, window, i) for i in range(window.taps)], 1)
    return x


def tap(padded: Array, axis: int, window: Window, index: int) -> Array:
    start = index * window.dilation
    stop = start + (window.count - 1) * window.stride + 1
    return lax.slice_in_dim(padded, start, stop, window.stride, axis)


def _depthwise(x: Array, weight: Array, windows: Sequence[Window]) -> Array:
    if len(windows) == 2 and all(w.stride == 1 and w.count == w.size for w in windows):
        return _depthwise_flat(x, weight, *windows)
    for window in windows:
        x = pad_axis(x, window.axis, window.padding, window.overhang)
    weight, terms = weight.reshape(weight.shape[0], -1), []
    for index, taps in enumerate(itertools.product(*(range(w.taps) for w in windows))):
        shifted = x
        for window, offset in zip(windows, taps, strict=True):
            shifted = tap(shifted, window.axis, window, offset)
        terms.append(_scaled(shifted, weight, index))
    return reduce(lax.add, terms)


def _depthwise_flat(x: Array, weight: Array, rows: Window, columns: Window) -> Array:
    """Shifts each image as one long row, since rows of 7 or 14 fill vector registers poorly."""
    width, area = columns.size, rows.size * columns.size
    before = rows.padding * width + columns.padding
    after = rows.overhang * width + columns.overhang
    flat = pad_axis(x.reshape(*x.shape[:2], area), 2, before, after)
    weight, sums = weight.reshape(weight.shape[0], -1), []
    for j in range(columns.taps):
        terms = []
        for i in range(rows.taps):
            start = i * rows.dilation * width + j * columns.dilation
            shifted = lax.slice_in_dim(flat, start, start + area, axis=2)
            terms.append(_scaled(shifted, weight, i * columns.taps + j))
        total = reduce(lax.add, terms)
        source = np.arange(area) % width + j * columns.dilation - columns.padding
        if not (inside := (source >= 0) & (source < width)).all():  # else it is the next row's
            mask = lax.broadcast_in_dim(inside, total.shape, (2,))
            total = lax.select(mask, total, lax.full(total.shape, 0, total.dtype))
        sums.append(total)
    return reduce(lax.add, sums).reshape(x.shape)


def _scaled(x: Array, weight: Array, index: int) -> Array:
    column = lax.slice_in_dim(weight, index, index + 1, axis=1)
    return lax.mul(x, lax.broadcast_in_dim(column, x.shape, (0, 1)))
