"""Complex numbers. Arrays hold logical values, so torch's lazy conjugates are applied at once."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.arrays import full, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, is_complex
from torch2xla.converters.elementwise.arithmetic import binary
from torch2xla.converters.elementwise.unary import unary
from torch2xla.converters.registry import aten, converter, prims

unary(jnp.conj, aten._conj.default, aten._conj_copy.default, prims.conj.default, promote=False)
unary(jnp.conj, aten._conj_physical.default, prims.conj_physical.default, promote=False)
unary(lax.neg, aten._neg_view.default, aten._neg_view_copy.default, promote=False)
unary(jnp.real, prims.real.default, promote=False)
unary(jnp.imag, prims.imag.default, promote=False)
binary(lax.complex, aten.complex.default, promote=False)


@converter(aten.view_as_real.default, aten.view_as_real_copy.default)
def view_as_real(ctx: Context, x: Array) -> Array:
    return jnp.stack([lax.real(x), lax.imag(x)], -1)


@converter(aten.view_as_complex.default, aten.view_as_complex_copy.default)
def view_as_complex(ctx: Context, x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@converter(aten.polar.default)
def polar(ctx: Context, radius: Array, angle: Array) -> Array:
    return lax.complex(radius * lax.cos(angle), radius * lax.sin(angle))


@converter(aten.angle.default)
def angle(ctx: Context, x: Array) -> Array:
    if is_complex(x.dtype):
        return lax.atan2(lax.imag(x), lax.real(x))
    x = cast(x, ctx.out.dtype)
    return where(x != x, x, where(x < 0, np.pi, full(x, 0)))
