"""Elementwise arithmetic on two or more operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.arrays import broadcast, full, is_empty, ranked, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, is_complex, is_float
from torch2xla.converters.fences import opaque
from torch2xla.converters.registry import aten, converter, prims
from torch2xla.graph.spec import spec_of, tensor_specs


def plus(a: Array, b: Array) -> Array:
    return (lax.bitwise_or if a.dtype == np.bool_ else lax.add)(*ranked(a, b))


def times(a: Array, b: Array) -> Array:
    return (lax.bitwise_and if a.dtype == np.bool_ else lax.mul)(*ranked(a, b))


def divide(a: Array, b: Array) -> Array:
    """A correctly rounded quotient, so that flooring 41.0 / 41 gives 1."""
    shape = lax.broadcast_shapes(a.shape, b.shape)
    if not is_float(a.dtype):
        return lax.div(*ranked(a, b))
    # XLA would multiply by the reciprocal of a constant or broadcast divisor.
    a, b = broadcast(a, shape), broadcast(b, shape)
    return lax.div(a, opaque(b, elsewhere=lax.select(a != a, a, b)))


def _written_number(ctx: Context) -> float | None:
    """The second operand, if the graph spells it out as a real number."""
    number = ctx.node.args[1] if len(ctx.node.args) > 1 else None
    return number if isinstance(number, (int, float)) else None


def _scaled(x: Array, alpha: Array | None) -> Array:
    return x if alpha is None else times(x, alpha)


@converter(aten.add.Tensor, aten.add.Scalar, prims.add.default, promote=True)
def add(ctx: Context, a: Array, b: Array, alpha: Array | None = None) -> Array:
    return plus(a, _scaled(b, alpha))


@converter(aten.sub.Tensor, aten.sub.Scalar, prims.sub.default, promote=True)
def sub(ctx: Context, a: Array, b: Array, alpha: Array | None = None) -> Array:
    return lax.sub(*ranked(a, _scaled(b, alpha)))


@converter(aten.rsub.Tensor, aten.rsub.Scalar, promote=True)
def rsub(ctx: Context, a: Array, b: Array, alpha: Array | None = None) -> Array:
    return sub(ctx, b, a, alpha)


@converter(aten.mul.Tensor, aten.mul.Scalar, prims.mul.default, promote=True)
def mul(ctx: Context, a: Array, b: Array) -> Array:
    return times(a, b)


def _check_divisor(ctx: Context, b: Array) -> None:
    known_safe = (_written_number(ctx) or 0) % 256 != 0  # not zero in any integer dtype
    # Eager allows it on CUDA, with any result.
    is_allowed = any(spec.device.type == "cuda" for spec in tensor_specs(spec_of(ctx.node)))
    if b.dtype.kind in "iu" and not (known_safe or is_allowed or is_empty(ctx.out)):
        ctx.check(b != 0, RuntimeError, "ZeroDivisionError")


@converter(
    aten.div.Tensor,
    aten.div.Scalar,
    aten.div.Tensor_mode,
    aten.div.Scalar_mode,
    prims.div.default,
    promote=True,
)
def div(ctx: Context, a: Array, b: Array, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return floor_divide(ctx, a, b)
    _check_divisor(ctx, b)
    has_exact_reciprocal = math.frexp(_written_number(ctx) or 0)[0] == 0.5
    quotient = lax.div(a, b) if has_exact_reciprocal else divide(a, b)
    if rounding_mode == "trunc" and is_float(a.dtype):
        # torch rounds a 16-bit quotient before it truncates it.
        return jnp.trunc(cast(quotient, ctx.out.dtype))
    return quotient


@converter(aten.floor_divide.default, aten.floor_divide.Scalar, promote=True)
def floor_divide(ctx: Context, a: Array, b: Array) -> Array:
    _check_divisor(ctx, b)
    a, b = ranked(a, b)
    rest = lax.rem(a, b)
    rounded_up = cast((rest != 0) & ((rest < 0) != (b < 0)), a.dtype)
    if not is_float(a.dtype):
        return lax.div(a, b) - rounded_up
    # Flooring a / b would be one too high where the quotient rounds up to a whole number.
    whole = lax.round(divide(a - rest, b) - rounded_up)
    quotient = divide(a, b)
    return where(b == 0, quotient, where(whole == 0, jnp.copysign(whole, quotient), whole))


@converter(
    aten.remainder.Tensor,
    aten.remainder.Scalar,
    aten.remainder.Scalar_Tensor,
    prims.remainder.default,
    promote=True,
)
def remainder(ctx: Context, a: Array, b: Array) -> Array:
    # torch takes the divisor's sign; lax.rem takes the dividend's.
    rest = fmod(ctx, a, b)
    return where((rest != 0) & ((rest < 0) != (b < 0)), plus(rest, b), rest)


@converter(aten.fmod.Tensor, aten.fmod.Scalar, prims.fmod.default, promote="exact")
def fmod(ctx: Context, a: Array, b: Array) -> Array:
    _check_divisor(ctx, b)
    return lax.rem(*ranked(a, b))


@converter(aten.pow.Tensor_Scalar, promote=True, keep=("exponent",))
def pow_by_number(ctx: Context, x: Array, exponent: Any) -> Array:
    if exponent == 0:
        return full(x, 1)
    if exponent == 1:
        return x
    if isinstance(exponent, (int, float)):
        if exponent in (2, 3) or (x.dtype.kind in "iu" and exponent > 0):
            return lax.integer_pow(x, int(exponent))
        if x.dtype.kind in "fc" and exponent in (-1, -2):
            return lax.integer_pow(x, int(exponent))
        if exponent in (0.5, -0.5):
            return lax.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    return power(ctx, x, cast(exponent, x.dtype))


@converter(aten.pow.Tensor_Tensor, aten.pow.Scalar, prims.pow.default, promote=True)
def power(ctx: Context, base: Array, exponent: Array) -> Array:
    base, exponent = broadcast(base, ctx.out.shape), broadcast(exponent, ctx.out.shape)
    if base.dtype == np.bool_:
        return base | ~exponent
    return lax.pow(base, exponent) if base.dtype.kind in "fc" else _integer_power(base, exponent)


def _integer_power(base: Array, exponent: Array) -> Array:
    # jnp.power reads only six bits of the exponent, and has no rule for negative ones.
    def square_and_multiply(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        result, factor, bits = state
        return where(bits & 1 == 1, result * factor, result), factor * factor, bits >> 1

    start = (full(base, 1), base, exponent)
    result = lax.fori_loop(0, 8 * base.dtype.itemsize, square_and_multiply, start)[0]
    return where((exponent < 0) & (jnp.abs(base) != 1), 0, result)


@converter(aten.addcmul.default, promote=True)
def addcmul(ctx: Context, x: Array, a: Array, b: Array, *, value: Array | None = None) -> Array:
    return plus(x, times(_scaled(a, value), b))


@converter(aten.addcdiv.default, promote=True)
def addcdiv(ctx: Context, x: Array, a: Array, b: Array, *, value: Array | None = None) -> Array:
    return plus(x, divide(_scaled(a, value), b))


@converter(aten.lerp.Scalar, aten.lerp.Tensor, promote=True)
def lerp(ctx: Context, start: Array, end: Array, weight: Array) -> Array:
    # Stepping from the nearer end makes weights of 0 and 1 exact.
    near_start = lax.abs(weight) < 0.5
    step = times(where(near_start, weight, weight - 1), lax.sub(*ranked(end, start)))
    return plus(where(near_start, start, end), step)


@converter(aten.logaddexp.default, promote=True)
def logaddexp(ctx: Context, a: Array, b: Array) -> Array:
    if not is_complex(a.dtype):
        return jnp.logaddexp(*ranked(a, b))
    # JAX wraps the imaginary part into one turn, and torch keeps that of the greater operand.
    a_leads = a.real > b.real
    high, low = where(a_leads, a, b), where(a_leads, b, a)
    return high + where(low.real == -np.inf, 0, lax.log1p(lax.exp(low - high)))


@converter(aten.ldexp.Tensor, promote=True)
def ldexp(ctx: Context, x: Array, exponent: Array) -> Array:
    if is_complex(x.dtype) or ctx.spec("other").dtype.is_floating_point:
        return times(x, lax.pow(full(exponent, 2), exponent))
    return jnp.ldexp(*ranked(x, cast(jnp.clip(exponent, -4096, 4096), np.int32)))


def binary(fn: Callable[..., Array], *ops: Any, promote: Any = True) -> None:
    @converter(*ops, promote=promote)
    def apply(ctx: Context, a: Array, b: Array) -> Array:
        return fn(*ranked(a, b))


binary(lax.atan2, aten.atan2.default, prims.atan2.default)
binary(jnp.hypot, aten.hypot.default, prims.hypot.default)
binary(jnp.logaddexp2, aten.logaddexp2.default)
binary(jnp.copysign, aten.copysign.Tensor, aten.copysign.Scalar, promote="exact")
binary(jnp.gcd, aten.gcd.default, prims.gcd.default)


def _needs_true_doubles(ctx: Context, a: Any, b: Any) -> str | None:
    is_emulated = ctx.platform == "tpu" and spec_of(ctx.node).dtype == torch.float64
    return "a TPU's float64 is a pair of float32, with other neighbours" if is_emulated else None


@converter(
    aten.nextafter.default, prims.nextafter.default, promote="exact", rejects=_needs_true_doubles
)
def nextafter(ctx: Context, a: Array, b: Array) -> Array:
    return lax.nextafter(*ranked(a, b))
