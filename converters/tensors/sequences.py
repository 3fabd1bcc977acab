"""Evenly spaced values, and the windows of signal processing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.arrays import full, positions, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, jax_dtype, widened
from torch2xla.converters.elementwise.arithmetic import divide
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.tensors.creation import arange

_ENDPOINTS = ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")

converter(aten.range.default, aten.range.step)(arange)


def evenly_spaced(start: Array, end: Array, count: Any) -> Array:
    """torch's linspace, which steps from the nearer end so that both ends are exact."""
    if count == 1:
        return start.reshape(1)
    step = divide(end - start, cast(count - 1, start.dtype))
    at = positions((count,), 0)
    rising, falling = cast(at, start.dtype), cast(count - 1 - at, start.dtype)
    return where(at < count // 2, start + step * rising, end - step * falling)


def _points(start: Any, end: Any, count: Any, given: np.dtype) -> Array:
    dtype = widened(given) if given.kind not in "iu" else jax_dtype(torch.float64)
    return evenly_spaced(cast(cast(start, given), dtype), cast(cast(end, given), dtype), count)


@converter(*(getattr(aten.linspace, name) for name in _ENDPOINTS))
def linspace(ctx: Context, start: Any, end: Any, count: Any) -> Array:
    return cast(_points(start, end, count, ctx.out.dtype), ctx.out.dtype)


@converter(*(getattr(aten.logspace, name) for name in _ENDPOINTS))
def logspace(ctx: Context, start: Any, end: Any, count: Any, base: float) -> Array:
    dtype = ctx.out.dtype
    wide = jax_dtype(torch.complex128 if dtype.kind == "c" else torch.float64)
    wide = widened(dtype) if ctx.platform == "tpu" else wide
    exponents = cast(
        _points(start, end, count, wide if count == 1 or dtype.kind == "c" else dtype), wide
    )
    return cast(lax.pow(full(exponents, base), exponents), dtype)


def _window(name: str, overloads: str, shape: Callable[..., Array]) -> None:
    op = getattr(aten, f"{name}_window")

    @converter(op.default, *(getattr(op, overload) for overload in overloads.split()))
    def window(ctx: Context, length: Any, periodic: bool = True, *parameters: float) -> Array:
        if length in (0, 1):
            return full(ctx.out, 1)
        at = cast(positions((length,), 0), widened(ctx.out.dtype))
        return cast(shape(at / (length if periodic else length - 1), *parameters), ctx.out.dtype)


def _hamming(t: Array, alpha: float = 0.54, beta: float = 0.46) -> Array:
    return alpha - beta * lax.cos(2 * np.pi * t)


def _kaiser(t: Array, beta: float = 12.0) -> Array:
    x, peak = abs(beta) * lax.sqrt(lax.abs(1 - (2 * t - 1) ** 2)), full(t, abs(beta))
    return lax.exp(x - peak) * lax.bessel_i0e(x) / lax.bessel_i0e(peak)


_window("bartlett", "periodic", lambda t: 1 - lax.abs(2 * t - 1))
_window("blackman", "periodic", lambda t: _hamming(t, 0.42, 0.5) + 0.08 * lax.cos(4 * np.pi * t))
_window("hamming", "periodic periodic_alpha periodic_alpha_beta", _hamming)
_window("hann", "periodic", lambda t: _hamming(t, 0.5, 0.5))
_window("kaiser", "periodic beta", _kaiser)
