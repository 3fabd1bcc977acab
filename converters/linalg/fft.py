"""The three transforms that all of `torch.fft` comes down to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast
from torch2xla.converters.registry import aten, converter

# torch numbers the divisors 1, sqrt(n) and n. NumPy names the direction that divides by n.
_FORWARD = ("backward", "ortho", "forward")
_INVERSE = ("forward", "ortho", "backward")
# XLA transforms at most this many dimensions at once.
_MAX_DIMS = 3


def _half_precision(ctx: Context, x: Any, *_: Any) -> str | None:
    half = x.dtype in (torch.float16, torch.complex32)
    return "XLA has no half-precision complex numbers" if half else None


def _complex(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    transform, names = (jnp.fft.fftn, _FORWARD) if forward else (jnp.fft.ifftn, _INVERSE)
    for i in range(0, len(dims), _MAX_DIMS):
        x = transform(x, axes=dims[i : i + _MAX_DIMS], norm=names[normalization])
    return x


@converter(aten._fft_c2c.default, rejects=_half_precision)
def fft_c2c(ctx: Context, x: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    return _complex(x, dim, normalization, forward)


@converter(aten._fft_r2c.default, rejects=_half_precision)
def fft_r2c(
    ctx: Context, x: Array, dim: Sequence[int], normalization: int, onesided: bool
) -> Array:
    if not onesided:
        return _complex(cast(x, ctx.out.dtype), dim, normalization, True)
    x = cast(x, jnp.finfo(ctx.out.dtype).dtype)
    x = jnp.fft.rfftn(x, axes=dim[-_MAX_DIMS:], norm=_FORWARD[normalization])
    return _complex(x, dim[:-_MAX_DIMS], normalization, True)


@converter(aten._fft_c2r.default, rejects=_half_precision)
def fft_c2r(
    ctx: Context, x: Array, dim: Sequence[int], normalization: int, last_dim_size: int
) -> Array:
    x = _complex(x, dim[:-1], normalization, False)
    return jnp.fft.irfft(x, last_dim_size, dim[-1], _INVERSE[normalization])


@converter(aten.fft_fftfreq.default)
def fftfreq(ctx: Context, n: int, d: float) -> Array:
    steps = jnp.arange(n)
    return _frequencies(ctx, jnp.where(steps < (n + 1) // 2, steps, steps - n), n * d)


@converter(aten.fft_rfftfreq.default)
def rfftfreq(ctx: Context, n: int, d: float) -> Array:
    return _frequencies(ctx, jnp.arange(n // 2 + 1), n * d)


def _frequencies(ctx: Context, steps: Array, duration: float) -> Array:
    return cast(steps, ctx.out.dtype) / cast(duration, ctx.out.dtype)
