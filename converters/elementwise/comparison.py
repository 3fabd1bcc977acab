"""Comparisons, selection, and logical and bitwise ops."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla._compat import _torch
from torch2xla.converters.arrays import ranked, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast
from torch2xla.converters.elementwise.arithmetic import binary
from torch2xla.converters.elementwise.unary import unary
from torch2xla.converters.registry import aten, converter, prims


def _on_truth(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda a, b: fn(cast(a, np.bool_), cast(b, np.bool_))


def _shift_right(a: Array, b: Array) -> Array:
    return (lax.shift_right_logical if a.dtype.kind == "u" else lax.shift_right_arithmetic)(a, b)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _op, _prim = getattr(aten, _name), getattr(prims, _name)
    binary(getattr(lax, _name), _op.Tensor, _op.Scalar, _prim.default, promote="operands")

for _name in ("and", "or", "xor"):
    _fn, _op = getattr(lax, f"bitwise_{_name}"), getattr(aten, f"bitwise_{_name}")
    _prim = getattr(prims, f"bitwise_{_name}")
    binary(_fn, _op.Tensor, _op.Scalar, _op.Scalar_Tensor, _prim.default, promote="exact")
    binary(_on_truth(_fn), getattr(aten, f"logical_{_name}").default, promote=False)

for _fn, _op, _operator, _prim in (
    (lax.shift_left, aten.bitwise_left_shift, aten.__lshift__, prims.shift_left),
    (_shift_right, aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic),
):
    binary(_fn, _op.Tensor, _op.Tensor_Scalar, _op.Scalar_Tensor, promote="exact")
    binary(_fn, _operator.Tensor, _operator.Scalar, _prim.default, promote="exact")

binary(lax.max, aten.maximum.default, prims.maximum.default, promote="exact")
binary(lax.min, aten.minimum.default, prims.minimum.default, promote="exact")
binary(jnp.fmax, aten.fmax.default, prims.fmax.default, promote="exact")
binary(jnp.fmin, aten.fmin.default, prims.fmin.default, promote="exact")
unary(lax.bitwise_not, aten.bitwise_not.default, prims.bitwise_not.default, promote=False)
unary(lambda x: lax.bitwise_not(cast(x, np.bool_)), aten.logical_not.default, promote=False)


@converter(prims.where.default, promote="exact", keep=("pred",))
@converter(aten.where.self, promote="exact", keep=("condition",))
def where_(ctx: Context, condition: Array, a: Array, b: Array) -> Array:
    return where(cast(condition, np.bool_), a, b)


@converter(aten.masked_fill.Scalar, aten.masked_fill.Tensor, promote="exact", keep=("mask",))
def masked_fill(ctx: Context, x: Array, mask: Array, value: Array) -> Array:
    return where(mask, value, x)


@converter(
    aten.clamp.default,
    aten.clamp.Tensor,
    aten.clamp_min.default,
    aten.clamp_min.Tensor,
    promote="exact",
)
def clamp(ctx: Context, x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    # These forms differ only in the slope that jax.grad finds at a bound, which must be torch's.
    shares_ties = str(ctx.node.target).endswith(".Tensor") and not _torch.CLAMP_WINS_TIES
    below, above = (lax.lt, lax.gt) if _torch.CLAMP_WINS_TIES else (lax.le, lax.ge)
    for bound, is_out, extreme in ((min, below, lax.max), (max, above, lax.min)):
        if bound is not None and shares_ties:
            x = extreme(*ranked(x, bound))
        elif bound is not None:
            x = where(is_out(*ranked(x, bound)) | (bound != bound), bound, x)
    return x


@converter(aten.clamp_max.default, aten.clamp_max.Tensor, promote="exact")
def clamp_max(ctx: Context, x: Array, max: Array) -> Array:
    return clamp(ctx, x, None, max)


@converter(aten._assert_async.default, aten._assert_async.msg)
def assert_async(
    ctx: Context, x: Array, message: str = "Expected Tensor with single nonzero value, but got zero"
) -> None:
    ctx.check(cast(x, np.bool_), RuntimeError, message or "Assertion is failed", asserts=True)


@converter(aten._functional_assert_async.msg)
def functional_assert_async(ctx: Context, x: Array, message: str, token: Array) -> Array:
    assert_async(ctx, x, message)
    return token
