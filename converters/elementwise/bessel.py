"""Bessel and Airy functions: power series near zero, and Hankel's integral beyond."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import where
from torch2xla.converters.elementwise.unary import unary
from torch2xla.converters.registry import aten, prims

# With these, both methods reach double precision where they meet.
_SERIES_LIMIT = 2.1
_TERMS = 14
_NODES = 40


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    return jnp.polyval(jnp.asarray(coefficients[::-1], x.dtype), x)


@cache
def _quadrature(order: float) -> tuple[np.ndarray, np.ndarray]:
    from scipy.special import roots_genlaguerre  # slow to import, and seldom needed

    nodes, weights = roots_genlaguerre(_NODES, order - 0.5)
    return nodes, weights / weights.sum()


def _hankel(order: float, inverse: Array) -> Array:
    """K(order, z) over its leading term sqrt(pi / 2z) exp(-z), given 1 / z."""
    nodes, weights = (jnp.asarray(a, inverse.dtype) for a in _quadrature(order))
    return jnp.sum(weights * (1 + nodes * inverse[..., None] / 2) ** (order - 0.5), -1)


def _wave(order: float, x: Array, lag: float) -> Array:
    """The oscillating part of J + iY. The lag is applied apart, since x - lag would round."""
    phase = lax.complex(lax.cos(x), lax.sin(x)) * complex(math.cos(lag), -math.sin(lag))
    return phase * _hankel(order, lax.complex(jnp.zeros_like(x), 1 / x))


def _series(order: int, x: Array, sign: int) -> tuple[Array, Array]:
    """J (sign -1) or I (sign 1), and the sum that the second solution shares with it."""
    harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, _TERMS + 1))])
    plain = [sign**k / (math.factorial(k) * math.factorial(k + order)) for k in range(_TERMS)]
    weighted = [c * (harmonic[k] + harmonic[k + order]) / 2 for k, c in enumerate(plain)]
    first, rest = (_polynomial(c, x * x / 4) * (x / 2) ** order for c in (plain, weighted))
    return first, (lax.log(x / 2) + np.euler_gamma) * first - rest


def _far_cylinder(order: int, x: Array) -> Array:
    return lax.sqrt(2 / (np.pi * x)) * _wave(order, x, (order / 2 + 0.25) * np.pi)


def _j(order: int, x: Array) -> Array:
    size = lax.abs(x)
    value = where(
        size < _SERIES_LIMIT, _series(order, size, -1)[0], _far_cylinder(order, size).real
    )
    return where(x < 0, -value, value) if order else value


def _y(order: int, x: Array) -> Array:
    near = (_series(order, x, -1)[1] - (1 / x if order else 0)) * (2 / np.pi)
    return where(x == 0, -np.inf, where(x < _SERIES_LIMIT, near, _far_cylinder(order, x).imag))


def _k(order: int, x: Array, scaled: bool) -> Array:
    shared = _series(order, x, 1)[1]
    near = 1 / x + shared if order else -shared
    far = lax.sqrt(np.pi / (2 * x)) * _hankel(order, 1 / x)
    near, far = (near * lax.exp(x), far) if scaled else (near, far * lax.exp(-x))
    return where(x == 0, np.inf, where(x < _SERIES_LIMIT, near, far))


def _airy(x: Array) -> Array:
    even, odd = [3 ** (-2 / 3) / math.gamma(2 / 3)], [-(3 ** (-1 / 3)) / math.gamma(1 / 3)]
    for k in range(3, 3 * _TERMS, 3):
        even.append(even[-1] / (k * (k - 1)))
        odd.append(odd[-1] / (k * (k + 1)))
    near = _polynomial(even, x**3) + x * _polynomial(odd, x**3)
    size = lax.abs(x)
    z = 2 / 3 * size * lax.sqrt(size)
    far = where(x > 0, lax.exp(-z) / 2 * _hankel(1 / 3, 1 / z), _wave(1 / 3, z, np.pi / 4).real)
    far = where(size == np.inf, np.nan, far * lax.rsqrt(np.pi * lax.sqrt(size)))
    return where(size < _SERIES_LIMIT, near, far)


def _unscaled(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: lax.exp(lax.abs(x)) * fn(x)


def _spherical_j0(x: Array) -> Array:
    return where(x == 0, 1, where(lax.abs(x) == np.inf, 0, lax.sin(x) / x))


unary(lax.bessel_i0e, aten.special_i0e.default, prims.bessel_i0e.default)
unary(lax.bessel_i1e, aten.special_i1e.default, prims.bessel_i1e.default)
unary(_unscaled(lax.bessel_i0e), aten.i0.default, prims.bessel_i0.default)
unary(_unscaled(lax.bessel_i1e), aten.special_i1.default, prims.bessel_i1.default)
unary(_unscaled(lax.bessel_i0e), aten.special_modified_bessel_i0.default)
unary(_unscaled(lax.bessel_i1e), aten.special_modified_bessel_i1.default)
unary(partial(_j, 0), aten.special_bessel_j0.default, prims.bessel_j0.default)
unary(partial(_j, 1), aten.special_bessel_j1.default, prims.bessel_j1.default)
unary(partial(_y, 0), aten.special_bessel_y0.default)
unary(partial(_y, 1), aten.special_bessel_y1.default)
unary(partial(_k, 0, scaled=False), aten.special_modified_bessel_k0.default)
unary(partial(_k, 1, scaled=False), aten.special_modified_bessel_k1.default)
unary(partial(_k, 0, scaled=True), aten.special_scaled_modified_bessel_k0.default)
unary(partial(_k, 1, scaled=True), aten.special_scaled_modified_bessel_k1.default)
unary(_spherical_j0, aten.special_spherical_bessel_j0.default, prims.spherical_bessel_j0.default)
unary(_airy, aten.special_airy_ai.default)
