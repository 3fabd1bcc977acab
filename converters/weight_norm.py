"""Weight normalisation, `w = g * v / |v|`, with one norm for each index along `dim`."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import widen
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.results import as_results


def _sum_except(x: Array, dim: int) -> Array:
    return x.sum([axis for axis in range(x.ndim) if axis != dim % x.ndim], keepdims=True)


@converter(aten._weight_norm_interface.default)
def weight_norm(ctx: Context, v: Array, g: Array, dim: int) -> tuple[Array, ...]:
    v = widen(v)
    norms = jnp.sqrt(_sum_except(v * v, dim))
    return as_results(ctx, [v * (widen(g).reshape(norms.shape) / norms), norms])


@converter(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    ctx: Context, grad: Array, v: Array, g: Array, norms: Array, dim: int
) -> tuple[Array, ...]:
    grad, v = widen(grad), widen(v)
    along_v = _sum_except(grad * v, dim)
    g, norms = (widen(x).reshape(along_v.shape) for x in (g, norms))
    v_grad = g / norms * (grad - v * (along_v / (norms * norms)))
    return as_results(ctx, [v_grad, (along_v / norms).reshape(ctx.out[1].shape)])
