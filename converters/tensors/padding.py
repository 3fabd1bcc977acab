"""Constant, reflection and replication padding. Circular padding reaches us as slices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.spatial.windows import pad_axis, pull_back

Ints = Sequence[int]


def _sides(ndim: int, padding: Ints) -> list[tuple[int, Any, Any]]:
    """torch lists each axis's low and high side, starting from the last axis."""
    return [(ndim - 1 - i // 2, padding[i], padding[i + 1]) for i in range(0, len(padding), 2)]


@converter(aten.constant_pad_nd.default)
def constant_pad(ctx: Context, x: Array, pad: Ints, value: Any) -> Array:
    config = [(0, 0, 0)] * x.ndim
    for axis, low, high in _sides(x.ndim, pad):
        config[axis] = (low, high, 0)
    return lax.pad(x, cast(value, x.dtype), config)


def _mirrored(x: Array, axis: int, low: int, high: int) -> list[Array]:
    size = x.shape[axis]
    before = lax.slice_in_dim(x, 1, low + 1, axis=axis)
    after = lax.slice_in_dim(x, size - 1 - high, size - 1, axis=axis)
    return [lax.rev(before, [axis]), x, lax.rev(after, [axis])]


def _repeated(x: Array, axis: int, low: int, high: int) -> list[Array]:
    first, last = (lax.index_in_dim(x, i, axis) for i in (0, x.shape[axis] - 1))
    return [jnp.repeat(first, low, axis), x, jnp.repeat(last, high, axis)]


def _extended(pieces: Callable[..., list[Array]], padding: Ints, x: Array) -> Array:
    for axis, low, high in _sides(x.ndim, padding):
        # A negative side crops, after the other side has been filled from the whole input.
        x = lax.concatenate(pieces(x, axis, max(low, 0), max(high, 0)), axis)
        x = pad_axis(x, axis, min(low, 0), min(high, 0))
    return x


def _family(name: str, pieces: Callable[..., list[Array]]) -> None:
    names = [f"{name}_pad{rank}d" for rank in (1, 2, 3)]

    @converter(*(getattr(aten, op).default for op in names))
    def forward(ctx: Context, x: Array, padding: Ints) -> Array:
        return _extended(pieces, padding, x)

    @converter(*(getattr(aten, f"{op}_backward").default for op in names))
    def backward(ctx: Context, grad: Array, x: Array, padding: Ints) -> Array:
        return cast(pull_back(partial(_extended, pieces, padding), widen(x), widen(grad)), x.dtype)


_family("reflection", _mirrored)
_family("replication", _repeated)
