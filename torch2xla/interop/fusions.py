"""Makes a function right on the CPU under XLA's default options, which the user's `jit` has.

YNNPACK fuses elementwise work into a large reduction. It then gives wrong sums over broadcast
operands, drops NaN from a maximum, and crashes at rank 7. The backend turns that fusion off. Here
each such reduction is fenced from what feeds it, and so is each broadcast, since `jax.grad` makes
a sum of it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from torch2xla._compat import _jax
from torch2xla.converters.dtypes import is_float, widen

# YNNPACK leaves smaller reductions alone.
MIN_FUSED_SIZE = 4096

_EXTREMES = (lax.reduce_max_p, lax.reduce_min_p)
# These broadcast a dimension of one by themselves.
_BROADCASTING = (lax.add_p, lax.sub_p, lax.mul_p, lax.div_p, lax.max_p, lax.min_p, lax.pow_p)


def fenced(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = core.jaxpr_as_fun(_rewritten(closed))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _rewritten(value: Any) -> Any:
    """A jaxpr, or any other parameter of an equation, with the fences in."""
    if type(value) is tuple:
        return tuple(map(_rewritten, value))
    if not isinstance(value, core.ClosedJaxpr):
        return value
    return jax.make_jaxpr(partial(_jax.interpret, value, _apply))(*value.in_avals)


def _apply(equation: Any, bind: Callable[..., Any], args: list[Any]) -> Any:
    primitive, params = equation.primitive, {k: _rewritten(v) for k, v in equation.params.items()}
    if primitive is lax.reduce_sum_p:
        args = [_fence(args[0])]
    elif primitive in _EXTREMES and _is_at_risk(args[0]):
        # A sum of magnitudes is NaN just when an element is.
        x = _fence(args[0])
        total = lax.reduce_sum(lax.abs(widen(lax.stop_gradient(x))), params["axes"])
        return jnp.where(total != total, np.array(np.nan, x.dtype), bind([x], params))
    elif primitive in _BROADCASTING and _is_at_risk(result := equation.outvars[0].aval):
        shape = result.shape
        args = [
            x if np.shape(x) in ((), shape) else _fence(jnp.broadcast_to(x, shape)) for x in args
        ]
    value = bind(args, params)
    return _fence(value) if primitive is lax.broadcast_in_dim_p and np.ndim(args[0]) else value


def _is_at_risk(x: Any) -> bool:
    return is_float(x.dtype) and not (isinstance(x.size, int) and x.size < MIN_FUSED_SIZE)


def _fence(x: Array) -> Array:
    """Changes no value. YNNPACK does not know the op, and it is its own transpose."""
    if not _is_at_risk(x):
        return x
    kind = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, kind.nexp, kind.nmant) if kind.bits >= 16 else x
