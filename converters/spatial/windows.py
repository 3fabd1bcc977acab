"""Sliding windows and resampling tables, one axis at a time. Shared by pooling and resizing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.context import Context

# Up to this many taps, a window is read as shifted slices or gathers, which fuse into one loop.
MAX_UNROLLED_TAPS = 16


def spatial_rank(ctx: Context) -> int:
    """Only an op's name tells a batch of images from one volume."""
    return 3 if "3d" in str(ctx.node.target) else 2


def per_axis(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """torch lets one number stand for every spatial axis."""
    values = tuple(values) if isinstance(values, Sequence) else (values,)
    return values * rank if len(values) == 1 else values


def pad_axis(x: Array, axis: int, low: Any, high: Any, fill: Any = 0, interior: int = 0) -> Array:
    if low == 0 and high == 0 and interior == 0:
        return x
    config = [(low, high, interior) if d == axis else (0, 0, 0) for d in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), config)


def from_axis(vector: Any, axis: int, ndim: int) -> Array:
    """Shapes the array so that its dimensions broadcast from `axis` on."""
    return jnp.reshape(vector, vector.shape + (1,) * (ndim - axis - vector.ndim))


def pull_back(fn: Callable[[Array], Array], primal: Array, grad: Array) -> Array:
    return jax.vjp(fn, primal)[1](grad)[0]


@dataclass(frozen=True)
class Window:
    """`count` windows of `taps` elements each, along an axis of length `size`."""

    axis: int
    size: Any
    count: Any
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def overhang(self) -> Any:
        """How far the last window reaches past the end; negative if it stops short."""
        reach = (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return reach - self.padding - self.size

    @property
    def tiles(self) -> bool:
        """The windows lie edge to edge."""
        return self.dilation == 1 and (self.taps == self.stride or self.count == 1)

    def starts(self) -> Array:
        return lax.iota(np.int32, self.count) * self.stride - self.padding

    def padded(self, x: Array, fill: Any) -> Array:
        return pad_axis(x, self.axis, self.padding, self.overhang, fill)

    def shifted(self, x: Array, fill: Any) -> list[Array]:
        """For each tap, that element of every window."""
        x, span = self.padded(x, fill), (self.count - 1) * self.stride + 1
        firsts = range(0, self.taps * self.dilation, self.dilation)
        return [lax.slice_in_dim(x, i, i + span, self.stride, self.axis) for i in firsts]

    def stacked(self, x: Array, fill: Any) -> Array:
        """Splits the axis in two: which window, then which tap."""
        x, axis = self.padded(x, fill), self.axis
        if self.tiles:
            return x.reshape(*x.shape[:axis], self.count, self.taps, *x.shape[axis + 1 :])
        taps = np.arange(self.taps, dtype=np.int32) * self.dilation
        return jnp.take(x, (self.starts() + self.padding)[:, None] + taps, axis, mode="clip")

    def placed(self, x: Array, tap: int) -> Array:
        """The transpose of `shifted` for one tap."""
        low = tap * self.dilation - self.padding
        high = self.size - low - (self.count - 1) * self.stride - 1
        return pad_axis(x, self.axis, low, high, interior=self.stride - 1)

    def spread(self, x: Array) -> Array:
        """Gives each element its window's value. Only for windows that tile."""
        x = jnp.repeat(x, self.taps, self.axis)
        return pad_axis(x, self.axis, -self.padding, -self.overhang)


def sliding_windows(
    rank: int,
    shape: Sequence[Any],
    counts: Sequence[Any],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int] = 1,
) -> list[Window]:
    """The windows over the last `rank` axes of `shape`; `counts` ends with their numbers."""
    settings = (per_axis(v, rank) for v in (kernel_size, stride or kernel_size, padding, dilation))
    axes = range(len(shape) - rank, len(shape))
    return [Window(*w) for w in zip(axes, shape[-rank:], counts[-rank:], *settings, strict=True)]


@dataclass(frozen=True)
class Taps:
    """A sparse linear map on one axis: `out[i] = sum(weight[i] * x[index[i]])`, where `used[i]`."""

    index: np.ndarray
    weight: np.ndarray
    used: np.ndarray

    def apply(self, x: Array, axis: int) -> Array:
        def term(columns: int | slice) -> Array:
            index, used = self.index[:, columns].astype(np.int32), self.used[:, columns]
            values = jnp.take(x, index, axis, mode="clip")
            if not (self.weight[self.used] == 1).all():
                values *= from_axis(self.weight[:, columns].astype(x.dtype), axis, values.ndim)
            # A zero weight would not do: it lets a NaN from outside the window in.
            return (
                values if used.all() else jnp.where(from_axis(used, axis, values.ndim), values, 0)
            )

        width = self.index.shape[1]
        if width > MAX_UNROLLED_TAPS:
            return term(slice(None)).sum(axis + 1, x.dtype)
        return reduce(lax.add, map(term, range(width)))

    def transposed(self, size: int) -> Taps:
        """The map that a gradient takes back to an axis of `size`: gathers again, not scatters."""
        order = np.argsort(self.index[self.used], kind="stable")
        rows = self.index[self.used][order]
        counts = np.bincount(rows, minlength=size)
        used = np.arange(max(counts.max(initial=0), 1)) < counts[:, None]
        index, weight = np.zeros(used.shape, np.int64), np.zeros(used.shape, self.weight.dtype)
        index[used] = np.nonzero(self.used)[0][order]
        weight[used] = self.weight[self.used][order]
        return Taps(index, weight, used)


def adaptive_windows(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each adaptive window's positions, the last one repeated to fill its row, and which count."""
    steps = np.arange(count)[:, None]
    start, end = steps * size // count, -(-(steps + 1) * size // count)
    positions = start + np.arange((end - start).max())
    return np.minimum(positions, end - 1), positions < end


def cubic(distance: Any, a: float, xp: Any = jnp) -> Any:
    """Keys's cubic convolution kernel, for distances from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return xp.where(distance <= 1, near, far)
