"""Gamma, error and related special functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.arrays import broadcast, full, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, jax_dtype
from torch2xla.converters.elementwise.unary import unary
from torch2xla.converters.registry import aten, converter, prims

# Bernoulli numbers B2, B4, ... B16.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def _digamma(x: Array) -> Array:
    # At zero torch gives the one-sided limit, and XLA gives NaN.
    return where(x == 0, jnp.copysign(full(x, np.inf), -x), where(x == np.inf, x, lax.digamma(x)))


def _erfcx(x: Array) -> Array:
    # exp(x * x) overflows for large x, where the asymptotic series has converged.
    far = x > (25 if x.dtype == np.float64 else 8)
    series = [(-0.5) ** k * math.prod(range(1, 2 * k, 2)) for k in reversed(range(9))]
    asymptote = jnp.polyval(jnp.asarray(series, x.dtype), 1 / (x * x)) / (x * math.sqrt(math.pi))
    near = where(far, 0, x)
    return where(far, asymptote, lax.exp(near * near) * lax.erfc(near))


def _log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return where(x < -1, lax.log(_erfcx(-t) / 2) - t * t, lax.log1p(-lax.erfc(t) / 2))


def _zeta(s: Array, q: Array) -> Array:
    """Hurwitz's zeta function, by Euler-Maclaurin summation once the terms' bases pass nine."""

    def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, base = state
        return where(base <= 9, total + base**-s, total), where(base <= 9, base + 1, base)

    whole = q == lax.floor(q)
    special_case = (s <= 1) | ((q <= 0) & (whole | (s != lax.floor(s))))
    start = (full(q, 0), where(special_case, 10, q))
    total, base = lax.while_loop(lambda state: jnp.any(state[1] <= 9), add_term, start)
    term = base**-s
    total += term * (base / (s - 1) + 0.5)
    for k, bernoulli in enumerate(_BERNOULLI):
        term *= s / base if k == 0 else (s + 2 * k - 1) / base * (s + 2 * k) / base
        total += where(term != term, 0, term) * (bernoulli / math.factorial(2 * k + 2))
    at_pole = (s == 1) | (~(s < 1) & (q <= 0) & whole)
    return where(at_pole, np.inf, where(special_case, np.nan, total))


@converter(aten.polygamma.default, promote=True)
def polygamma(ctx: Context, order: int, x: Array) -> Array:
    if order == 0:
        return _digamma(x)
    if order == 1:
        mirrored = x < 0.5
        value = _zeta(full(x, 2), where(mirrored, 1 - x, x))
        value = where(lax.abs(x) == np.inf, 0, value)
        return where(mirrored, (np.pi / lax.sin(np.pi * x)) ** 2 - value, value)
    return (-1) ** (order + 1) * math.exp(math.lgamma(order + 1)) * _zeta(full(x, order + 1), x)


def _incomplete_gamma(name: str, fn: Callable[..., Array], at_infinite_a: int) -> None:
    @converter(getattr(aten, name).default, getattr(prims, name).default, promote=True)
    def apply(ctx: Context, a: Array, x: Array) -> Array:
        a, x = broadcast(a, ctx.out.shape), broadcast(x, ctx.out.shape)
        low = (x == 0) | (a == np.inf)
        high = (a == 0) | (x == np.inf)
        # XLA's series cancels terms as large as a * log(a), which float32 cannot afford.
        wide = jax_dtype(torch.float64) if ctx.platform in ("cpu", "cuda") else a.dtype
        value = fn(*(cast(where(low | high, 1, operand), wide) for operand in (a, x)))
        value = where(low, at_infinite_a, where(high, 1 - at_infinite_a, value))
        undefined = (a < 0) | (x < 0) | ((a == x) & low & high) | ((a == 0) & (x != x))
        return where(undefined, np.nan, value)


def _binary(fn: Callable[..., Array], *ops: Any) -> None:
    @converter(*ops, promote=True)
    def apply(ctx: Context, a: Array, b: Array) -> Array:
        return fn(broadcast(a, ctx.out.shape), broadcast(b, ctx.out.shape))


def _times_log(log: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda x, y: where((x == 0) & (y == y), 0, x * log(y))


unary(lax.cbrt, prims.cbrt.default)
unary(lax.lgamma, aten.lgamma.default, prims.lgamma.default)
unary(_digamma, aten.digamma.default, prims.digamma.default)
unary(lax.erf_inv, aten.erfinv.default, prims.erf_inv.default)
unary(_erfcx, aten.special_erfcx.default, prims.erfcx.default)
unary(_log_ndtr, aten.special_log_ndtr.default)
# jax.scipy loads SciPy, which is slow, only when it is first used.
unary(lambda x: jax.scipy.special.ndtri(x), aten.special_ndtri.default, prims.ndtri.default)
_incomplete_gamma("igamma", lax.igamma, 0)
_incomplete_gamma("igammac", lax.igammac, 1)
_binary(_times_log(lax.log), aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
_binary(_zeta, prims.zeta.default)
for _fn, _op in ((_zeta, aten.special_zeta), (_times_log(lax.log1p), aten.special_xlog1py)):
    _binary(_fn, _op.default, _op.self_scalar, _op.other_scalar)
