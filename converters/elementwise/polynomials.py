"""Orthogonal polynomials, by their three-term recurrences."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import broadcast, full, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast
from torch2xla.converters.registry import aten, converter

# (x, k, the polynomial of degree k - 1, that of degree k) -> that of degree k + 1
Step = Callable[[Array, Array, Array, Array], Array]


def _family(name: str, first: Callable[[Array], Array], step: Step, bounded: bool = False) -> None:
    op = getattr(aten, f"special_{name}")

    @converter(op.default, op.x_scalar, op.n_scalar, promote=True)
    def evaluate(ctx: Context, x: Array, degree: Array) -> Array:
        x = broadcast(2 * x - 1 if name.startswith("shifted") else x, ctx.out.shape)
        # torch converts the degree to int64, and on x86 one out of range becomes negative.
        degree = where(lax.abs(degree) < 2.0**63, jnp.trunc(degree), -1)
        # torch gives NaN for a Hermite degree at which the values overflow.
        too_high = degree > (np.inf if not bounded else 512 if x.dtype == np.float64 else 128)

        def unfinished(state: tuple[Array, ...]) -> Array:
            k, _, current = state
            return (cast(k, x.dtype) < degree) & (current == current) & ~too_high

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            k, previous, current = state
            following = step(x, cast(k, x.dtype), previous, current)
            return k + 1, current, where(unfinished(state), following, current)

        # A float32 counter would stick at 2**24.
        start: tuple[Array, ...] = (jnp.ones((), int), full(x, 1), first(x))
        value = lax.while_loop(lambda state: jnp.any(unfinished(state)), advance, start)[2]
        return where(degree < 0, 0, where(degree == 0, 1, where(too_high, np.nan, value)))


_CHEBYSHEV: dict[str, Callable[[Array], Array]] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
for _kind, _first in _CHEBYSHEV.items():
    for _prefix in ("", "shifted_"):
        _family(f"{_prefix}chebyshev_polynomial_{_kind}", _first, lambda x, k, p, q: 2 * x * q - p)

_family("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * (x * q - k * p), True)
_family("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * q - k * p, True)
# These two step by a difference, which is exactly zero where the polynomials are constant.
_family(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, p, q: where(lax.is_finite(x), q + (k * (q - p) - x * q) / (k + 1), -x * q - k * p),
)
_family("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: x * q + k * (x * q - p) / (k + 1))
