"""Running sums, products and extremes along one dimension."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.arrays import axis_of, full, is_empty, positions, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, jax_dtype, widen
from torch2xla.converters.registry import aten, converter


def _running(op: Any, scan: Callable[..., Array], rejects: Any = None) -> None:
    @converter(op, rejects=rejects)
    def apply(ctx: Context, x: Array, dim: int) -> Array:
        x = cast(x, ctx.out.dtype)
        if x.ndim == 0 or is_empty(x):
            return x
        x = cast(x, np.int32) if x.dtype == np.bool_ else widen(x)
        if ctx.platform == "cpu" and x.dtype == np.float32:
            # As eager's CPU kernel does, so that a total can come back from beyond float32's range.
            x = cast(x, jax_dtype(torch.float64))
        return cast(scan(x, axis=axis_of(x, dim)), ctx.out.dtype)


def _complex(ctx: Context, x: Any, dim: int) -> str | None:
    return "XLA takes another branch of the complex logarithm" if x.dtype.is_complex else None


_running(aten.cumsum.default, lax.cumsum)
_running(aten.cumprod.default, lax.cumprod)
_running(aten.logcumsumexp.default, lax.cumlogsumexp, rejects=_complex)


def _running_extreme(op: Any, scan: Callable[..., Array]) -> None:
    @converter(op)
    def apply(ctx: Context, x: Array, dim: int) -> tuple[Array, Array]:
        if x.ndim == 0 or is_empty(x):
            return x, full(ctx.out[1], 0)
        axis = axis_of(x, dim)
        keys = cast(x, np.uint8) if x.dtype == np.bool_ else lax.stop_gradient(x)
        # The latest element to equal the extreme holds it, and once a NaN is seen only NaNs do.
        leads = (keys == scan(keys, axis=axis)) | (keys != keys)
        at = lax.cummax(where(leads, positions(x.shape, axis), 0), axis=axis)
        values = jnp.take_along_axis(x, at, axis, mode="promise_in_bounds")
        return values, cast(at, ctx.out[1].dtype)


_running_extreme(aten.cummax.default, lax.cummax)
_running_extreme(aten.cummin.default, lax.cummin)
