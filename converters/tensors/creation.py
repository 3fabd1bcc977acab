"""New tensors, casts and copies."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.arrays import broadcast, full, positions, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, is_complex, jax_dtype, widened
from torch2xla.converters.registry import aten, converter, prims


@converter(
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_permuted.default,
    aten.empty_strided.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
    aten.new_zeros.default,
    aten.zero.default,
    aten.zeros.default,
    aten.zeros_like.default,
    aten._efficientzerotensor.default,
    aten._new_zeros_with_same_feature_meta.default,
    prims.empty_permuted.default,
    prims.empty_strided.default,
)
def zeros(ctx: Context, *_: Any, **__: Any) -> Array:
    return full(ctx.out, 0)


@converter(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(ctx: Context, *_: Any) -> Array:
    return full(ctx.out, 1)


@converter(aten.full.default, aten.full_like.default, dynamic=("fill_value",))
@converter(aten.fill.Scalar, aten.fill.Tensor, prims.fill.default, dynamic=("value",))
def fill(ctx: Context, _: Any, value: Any) -> Array:
    return full(ctx.out, value)


@converter(aten.new_full.default, dynamic=("fill_value",))
def new_full(ctx: Context, x: Array, size: Any, value: Any) -> Array:
    return full(ctx.out, value)


@converter(aten.scalar_tensor.default, dynamic=("s",))
def scalar_tensor(ctx: Context, value: Any) -> Array:
    return full(ctx.out, value)


def _range_dtype(ctx: Context, *numbers: Any) -> np.dtype:
    """What torch steps in: the widest dtype of the kind, where the platform has it."""
    fractional = any(
        isinstance(n, float) or getattr(n, "dtype", np.dtype(int)).kind == "f" for n in numbers
    )
    if ctx.out.dtype.kind in "iub" or not fractional:
        return jax_dtype(torch.int64)
    return jax_dtype(torch.float64) if ctx.platform in ("cpu", "cuda") else widened(ctx.out.dtype)


@converter(aten.arange.default)
def arange_to(ctx: Context, end: Any) -> Array:
    return cast(positions(ctx.out.shape, 0), ctx.out.dtype)


@converter(aten.arange.start, aten.arange.start_step, dynamic=("start", "end", "step"))
def arange(ctx: Context, start: Any, end: Any, step: Any = 1) -> Array:
    dtype = _range_dtype(ctx, start, step)
    steps = lax.iota(dtype, ctx.out.shape[0])
    return cast(cast(start, dtype) + cast(step, dtype) * steps, ctx.out.dtype)


@converter(prims.iota.default, dynamic=("start",))
def iota(ctx: Context, length: Any, *, start: Any, step: Any, **_: Any) -> Array:
    return arange(ctx, start, None, step)


@converter(aten.eye.default, aten.eye.m)
def eye(ctx: Context, *_: Any) -> Array:
    return cast(positions(ctx.out.shape, 0) == positions(ctx.out.shape, 1), ctx.out.dtype)


def _above_diagonal(x: Array) -> Array:
    return positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)


def _clipped(diagonal: Any) -> Any:
    return max(min(diagonal, 2**31 - 1), -(2**31)) if isinstance(diagonal, int) else diagonal


@converter(aten.tril.default, dynamic=("diagonal",))
def tril(ctx: Context, x: Array, diagonal: Any) -> Array:
    return where(_above_diagonal(x) <= _clipped(diagonal), x, 0)


@converter(aten.triu.default, dynamic=("diagonal",))
def triu(ctx: Context, x: Array, diagonal: Any) -> Array:
    return where(_above_diagonal(x) >= _clipped(diagonal), x, 0)


@converter(
    aten.alias.default,
    aten.alias_copy.default,
    aten.clone.default,
    aten.detach.default,
    aten.detach_copy.default,
    aten.lift.default,
    aten.lift_fresh.default,
    aten.lift_fresh_copy.default,
    aten._lazy_clone.default,
    prims.clone.default,
    prims.view_of.default,
)
def same(ctx: Context, x: Array) -> Array:
    return x


@converter(
    aten._to_copy.default,
    prims.convert_element_type.default,
    prims.copy_strided.default,
    prims.device_put.default,
)
def convert(ctx: Context, x: Array, *_: Any) -> Array:
    return cast(x, ctx.out.dtype)


@converter(aten.copy.default)
def copy(ctx: Context, x: Array, source: Array) -> Array:
    return broadcast(cast(source, x.dtype), x.shape)


@converter(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype.default)
def view_as_dtype(ctx: Context, x: Array, *_: Any) -> Array:
    dtype = ctx.out.dtype
    if is_complex(x.dtype):
        x = lax.concatenate([x.real[..., None], x.imag[..., None]], x.ndim)
    if is_complex(dtype):
        parts = _bitcast(x, (*ctx.out.shape, 2), np.finfo(dtype).dtype)
        return lax.complex(parts[..., 0], parts[..., 1])
    return _bitcast(x, ctx.out.shape, dtype)


def _bitcast(x: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if dtype == np.bool_:
        return _bitcast(x, shape, np.dtype(np.uint8)) != 0
    if x.dtype == np.bool_:
        x = cast(x, np.uint8)
    if dtype.itemsize > x.dtype.itemsize:
        x = lax.reshape(x, (*shape, dtype.itemsize // x.dtype.itemsize))
    return lax.reshape(lax.bitcast_convert_type(x, dtype), shape)


@converter(aten._assert_tensor_metadata.default)
def assert_tensor_metadata(ctx: Context, *_: Any, **__: Any) -> None:
    """Tracing has already checked it."""
