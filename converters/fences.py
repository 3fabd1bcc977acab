"""Ops that change no value, and keep XLA from merging or repeating the work around them."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from torch2xla.converters.arrays import full, lowest
from torch2xla.converters.dtypes import cast, is_complex, widen, widened


def opaque(x: Array, elsewhere: Array) -> Array:
    """Hides x from XLA's algebraic rewrites on the CPU, which drops the barrier before it fuses.

    Other platforms keep a barrier, where it would cost a pass over memory. They get `elsewhere`.
    """
    return lax.platform_dependent(
        x, elsewhere, cpu=lambda x, _: lax.optimization_barrier(x), default=lambda _, y: y
    )


def stored(x: Array) -> Array:
    """Real numbers as they are, but in memory. XLA's CPU compiler drops barriers before it fuses.

    It fuses no window, and this one changes no value, not even a zero's sign.
    """
    ones, whole = (1,) * x.ndim, [(0, 0)] * x.ndim
    least = np.array(lowest(x.dtype), x.dtype)
    return lax.reduce_window(x[None], least, lax.max, (2, *ones), (1, *ones), [(0, 1), *whole])[0]


def computed_once(x: Array) -> Array:
    """XLA's CPU compiler copies cheap ops into each kernel that reads them, but no division.

    LLVM then removes this one. A division of integers by a constant counts as cheap.
    """
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return stored(x)
    if is_complex(x.dtype):  # whose division by one would turn an infinity into NaN
        return lax.complex(computed_once(lax.real(x)), computed_once(lax.imag(x)))
    ones = full(x, 1)
    return lax.div(x, opaque(ones, ones))


def hidden_zero() -> Array:
    """A negative zero that neither XLA nor LLVM can know before the program runs."""
    zero = lax.optimization_barrier(jnp.float32(-0.0))
    return lax.platform_dependent(zero, cpu=stored, default=lambda zero: zero)


def rounded(x: Array, zero: Array) -> Array:
    """x plus the `hidden_zero`, which no rewrite sees through. Its derivatives get the same.

    After a product it is free: the two become one multiply-add, so that no later sum can.
    """
    return _rounded.bind(x, zero)


def _plus_zero(x: Array, zero: Array) -> Array:
    zero = lax.complex(zero, zero) if is_complex(x.dtype) else zero
    # On a GPU, narrowing the zero would be a kernel of its own.
    return cast(lax.add(widen(x), cast(zero, widened(x.dtype))), x.dtype)


def _batched(args: Any, axes: Any) -> tuple[Array, Any]:
    x, zero = args
    return rounded(x, zero if axes[1] is None else hidden_zero()), axes[0]


# A primitive, since JAX would leave a plain sum out of the derivative.
_rounded = Primitive("rounded")
_rounded.def_impl(lambda x, zero: x)
_rounded.def_abstract_eval(lambda x, zero: x)
ad.defjvp(_rounded, lambda tangent, x, zero: rounded(tangent, zero), None)
ad.primitive_transposes[_rounded] = lambda cotangent, x, zero: [
    cotangent if isinstance(cotangent, ad.Zero) else rounded(cotangent, zero),
    None,
]
batching.primitive_batchers[_rounded] = _batched
mlir.register_lowering(_rounded, mlir.lower_fun(_plus_zero, multiple_results=False))
