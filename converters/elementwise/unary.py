"""Elementwise functions of one operand."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch import fx

from torch2xla.converters.arrays import full, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, is_complex, is_float
from torch2xla.converters.elementwise.arithmetic import divide
from torch2xla.converters.fences import stored
from torch2xla.converters.registry import aten, converter, prims
from torch2xla.graph.spec import TensorSpec, spec_of

# How many ops may lie between a table of sines and its broadcast: a scale, a cast and some views.
_REACH = 8


def unary(fn: Callable[[Array], Any], *ops: Any, promote: Any = True) -> None:
    @converter(*ops, promote=promote)
    def apply(ctx: Context, x: Array) -> Array:
        return fn(x)


def _floats_only(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: fn(x) if is_float(x.dtype) else x


def _round_to_even(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _exp2(x: Array) -> Array:
    # lax.exp2 is exp(x * log 2), which misses whole powers of two.
    return lax.pow(full(x, 2), x)


def _logarithm(base: int) -> Callable[[Array], Array]:
    def log(x: Array) -> Array:
        result = lax.log(x) * (1 / math.log(base))
        if is_complex(x.dtype):
            return result
        # Whole powers must give whole results, because callers floor and ceil them.
        whole = lax.round(lax.stop_gradient(result))
        exact = (lax.pow(full(x, base), whole) == x) & lax.is_finite(whole)
        return result + where(exact, lax.stop_gradient(whole - result), 0)

    return log


def _sign(x: Array) -> Array:
    if x.dtype == np.bool_:
        return x
    # torch gives 0 for NaN.
    return lax.sign(x) if is_complex(x.dtype) else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@jax.custom_jvp
def _float_abs(x: Array) -> Array:
    return lax.abs(x)


# torch's slope at zero is 0, and JAX's is 1.
_float_abs.defjvps(lambda tangent, _, x: tangent * _sign(x))


def absolute(x: Array) -> Array:
    if x.dtype.kind in "bu":
        return x
    return _float_abs(x) if is_float(x.dtype) else lax.abs(x)


_IN_ATEN_AND_PRIMS: dict[str, Callable[[Array], Array]] = {
    "acos": lax.acos,
    "acosh": lax.acosh,
    "asin": lax.asin,
    "asinh": lax.asinh,
    "atan": lax.atan,
    "atanh": lax.atanh,
    "ceil": _floats_only(lax.ceil),
    "cosh": lax.cosh,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "exp": lax.exp,
    "exp2": _exp2,
    "expm1": lax.expm1,
    "floor": _floats_only(lax.floor),
    "log": lax.log,
    "log10": _logarithm(10),
    "log1p": lax.log1p,
    "log2": _logarithm(2),
    "neg": lax.neg,
    "reciprocal": lax.reciprocal,
    "round": _floats_only(_round_to_even),
    "rsqrt": lax.rsqrt,
    "sign": _sign,
    "sinh": lax.sinh,
    "sqrt": lax.sqrt,
    "tan": lax.tan,
    "tanh": lax.tanh,
    "trunc": _floats_only(jnp.trunc),
}
for _name, _fn in _IN_ATEN_AND_PRIMS.items():
    unary(_fn, getattr(aten, _name).default, getattr(prims, _name).default)


def _wave(fn: Callable[[Array], Array], ctx: Context, x: Array) -> Array:
    """XLA's CPU compiler takes these for cheap, and would redo rotary angles for every head."""
    is_kept = ctx.target.is_one_cpu and is_float(x.dtype) and _is_broadcast(ctx.node, _REACH)
    return stored(fn(x)) if is_kept else fn(x)


def _is_broadcast(node: fx.Node, reach: int) -> bool:
    """Whether the value becomes a larger one within so many ops."""
    size = spec_of(node).numel
    users = [user for user in node.users if isinstance(spec_of(user), TensorSpec)]
    return reach > 0 and any(
        spec_of(user).numel > size or _is_broadcast(user, reach - 1) for user in users
    )


for _name, _fn in (("sin", lax.sin), ("cos", lax.cos)):
    _ops = getattr(aten, _name).default, getattr(prims, _name).default
    converter(*_ops, promote=True)(partial(_wave, _fn))

unary(_sign, aten.sgn.default)
unary(lax.logistic, aten.sigmoid.default)
unary(lambda x: x - jnp.trunc(x), aten.frac.default)
unary(absolute, aten.abs.default, prims.abs.default, promote="operands")
unary(jnp.frexp, aten.frexp.Tensor, prims.frexp.default, promote=False)
unary(jnp.isnan, aten.isnan.default, promote=False)
unary(jnp.isinf, aten.isinf.default, promote=False)
unary(jnp.isfinite, prims.isfinite.default, promote=False)
unary(jnp.signbit, aten.signbit.default, prims.signbit.default, promote=False)


@converter(aten.round.decimals, promote=True)
def round_decimals(ctx: Context, x: Array, *, decimals: int) -> Array:
    if not is_float(x.dtype):
        return x
    scale = cast(10.0 ** abs(decimals), x.dtype)
    if decimals < 0:
        return _round_to_even(divide(x, scale)) * scale
    return divide(_round_to_even(x * scale), scale)


@converter(aten.nan_to_num.default)
def nan_to_num(
    ctx: Context, x: Array, nan: float | None, posinf: float | None, neginf: float | None
) -> Array:
    if is_complex(x.dtype):
        return lax.complex(*(nan_to_num(ctx, p, nan, posinf, neginf) for p in (x.real, x.imag)))
    if not is_float(x.dtype):
        return x
    limit = float(jnp.finfo(x.dtype).max)
    result = where(x == np.inf, limit if posinf is None else posinf, x)
    result = where(x == -np.inf, -limit if neginf is None else neginf, result)
    return where(x != x, nan or 0.0, result)
