"""Upsampling in every mode. Sizes are known, so each axis is a table of taps made with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen, widened
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.spatial.windows import Taps, cubic
from torch2xla.graph.ops import arguments

# Takes the input and output sizes, align_corners, the user's scale and the float type to use.
# Positions are worked out in torch's own precision, since rounding decides which pixel is nearest.
Table = Callable[[int, int, bool, float | None, Any], Taps]

# torch has another kernel for results whose sides add up to no more than this.
_SMALL_IMAGE = 128


def _step(size: int, count: int, corners: bool, scale: float | None, real: Any) -> Any:
    if corners:
        return real(size - 1) / real(count - 1) if count > 1 else real(0)
    return real(1 / scale) if scale else real(size) / real(count)


def _dense(index: np.ndarray, weight: np.ndarray) -> Taps:
    return Taps(index.astype(np.int64), weight, np.ones(index.shape, bool))


def _nearest(
    shift: float, size: int, count: int, corners: bool, scale: float | None, real: Any
) -> Taps:
    source = (np.arange(count, dtype=real) + real(shift)) * _step(size, count, False, scale, real)
    index = np.minimum(np.floor(source.astype(np.float32)), size - 1)
    return _dense(index[:, None], np.ones((count, 1)))


def _sources(size: int, count: int, corners: bool, scale: float | None, real: Any) -> np.ndarray:
    step, i = _step(size, count, corners, scale, real), np.arange(count, dtype=real)[:, None]
    return step * i if corners else step * (i + real(0.5)) - real(0.5)


def _linear(size: int, count: int, corners: bool, scale: float | None, real: Any) -> Taps:
    source = np.maximum(_sources(size, count, corners, None if size == count else scale, real), 0)
    left = np.minimum(np.floor(source), size - 1)
    t = np.clip(source - left, 0, 1)
    return _dense(np.minimum(left + np.arange(2), size - 1), np.hstack([1 - t, t]))


def _bicubic(size: int, count: int, corners: bool, scale: float | None, real: Any) -> Taps:
    source = _sources(size, count, corners, scale, real)
    left, offsets = np.minimum(np.floor(source), size - 1), np.arange(-1, 3, dtype=real)
    weight = cubic(np.abs(np.clip(source - left, 0, 1) - offsets), -0.75, np)
    return _dense(np.clip(left + offsets, 0, size - 1), weight)


def _antialiased(
    radius: int,
    kernel: Callable[[np.ndarray], np.ndarray],
    size: int,
    count: int,
    corners: bool,
    scale: float | None,
    real: Any,
) -> Taps:
    if size == count:
        return _dense(np.arange(size)[:, None], np.ones((size, 1)))
    step, half = _step(size, count, corners, scale, real), real(0.5)
    stretch = max(step, real(1))
    center = step * (np.arange(count, dtype=real)[:, None] + half)
    first = np.maximum((center - radius * stretch + half).astype(np.int64), 0)
    end = np.minimum((center + radius * stretch + half).astype(np.int64), size)
    index = first + np.arange(max((end - first).max(), 1))
    distance = np.abs((index.astype(real) - center + half) / stretch)
    weight = np.where((index < end) & (distance < radius), kernel(distance), 0)
    total = weight.sum(1, keepdims=True)
    return Taps(np.minimum(index, size - 1), weight / np.where(total, total, 1), index < end)


def _tables(
    table: Table, ctx: Context, sizes: Sequence[int], counts: Sequence[int], real: Any
) -> list[Taps]:
    named: dict[str, Any] = arguments(ctx.node)
    scales = [value for name, value in named.items() if name.startswith("scales")]
    is_small = len(counts) > 1 and sum(counts) <= _SMALL_IMAGE
    if "align_corners" not in named and (is_small or "grad_output" in named):
        # These nearest kernels work in float32, and the plain one ignores a scale near 1 or 2.
        real = np.float32
        if "exact" not in str(ctx.node.target):
            axes = zip(sizes, counts, scales, strict=True)
            scales = [None if count in (size, 2 * size) else scale for size, count, scale in axes]
    return [
        table(size, count, named.get("align_corners", False), scale, real)
        for size, count, scale in zip(sizes, counts, scales, strict=True)
    ]


def _repeats(taps: Taps, size: int) -> int:
    """How many times the table repeats each element, or 0 if it does anything else."""
    count, width = taps.index.shape
    if width > 1 or count % size or (taps.weight != 1).any():
        return 0
    return count // size if (taps.index[:, 0] == np.arange(count) // (count // size)).all() else 0


def _apply_to_bytes(taps: Taps, x: Array, axis: int) -> Array:
    """torch resizes uint8 with 16-bit fixed-point weights, and rounds after each axis."""
    same = taps.index[:, :, None] == taps.index[:, None, :]
    weight = (same * (taps.weight * taps.used)[:, None, :]).sum(2) * ~np.tril(same, -1).any(2)
    bits = next((b for b in range(22) if int(0.5 + weight.max() * 2 ** (b + 1)) >= 2**15), 22)
    fixed = np.trunc(weight * 2**bits + np.copysign(0.5, weight))
    total = replace(taps, weight=fixed).apply(x.astype(np.int32), axis)
    return jnp.clip((total + 2 ** (bits - 1)) >> bits, 0, 255).astype(np.uint8)


def resize(table: Table, ctx: Context, x: Array, *_: Any) -> Array:
    in_bytes = x.dtype == np.uint8
    interpolates = "align_corners" in arguments(ctx.node)  # all but nearest
    real = (np.float64 if interpolates else np.float32) if in_bytes else widened(x.dtype).type
    tables = _tables(table, ctx, x.shape[2:], ctx.out.shape[2:], real)
    x = widen(x) if interpolates else x
    for axis, taps in reversed(list(enumerate(tables, 2))):
        if repeats := _repeats(taps, x.shape[axis]):
            x = jnp.repeat(x, repeats, axis)
        elif in_bytes and interpolates:
            x = _apply_to_bytes(taps, x, axis)
        else:
            x = taps.apply(x, axis)
    return cast(x, ctx.out.dtype)


def resize_backward(table: Table, ctx: Context, grad: Array, *_: Any) -> Array:
    grad, shape = widen(grad), ctx.out.shape
    tables = _tables(table, ctx, shape[2:], grad.shape[2:], grad.dtype.type)
    for axis, taps in enumerate(tables, 2):
        grad = taps.transposed(shape[axis]).apply(grad, axis)
    return cast(grad, ctx.out.dtype)


def _symbolic_image(ctx: Context, x: Any, output_size: Any, *_: Any) -> str | None:
    known = all(isinstance(size, int) for size in (*x.shape[2:], *output_size))
    return None if known else "the image's size is symbolic"


_MODES: dict[str, Table] = {
    **{f"upsample_nearest{rank}d": partial(_nearest, 0.0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, 0.5) for rank in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _bicubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, 1, lambda d: 1 - d),
    "_upsample_bicubic2d_aa": partial(_antialiased, 2, lambda d: cubic(d, -0.5, np)),
    "_upsample_lanczos2d_aa": partial(_antialiased, 3, lambda d: np.sinc(d) * np.sinc(d / 3)),
}
for _name, _table in _MODES.items():
    converter(getattr(aten, _name).default, rejects=_symbolic_image)(partial(resize, _table))
    converter(getattr(aten, f"{_name}_backward").default)(partial(resize_backward, _table))
