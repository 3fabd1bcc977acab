"""Activation functions and their backward ops. Each condition is written so that NaN passes."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.arrays import full, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.registry import aten, converter

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@converter(aten.relu.default)
def relu(ctx: Context, x: Array) -> Array:
    return where(x <= 0, 0, x)


@converter(aten.threshold.default, promote=True)
def threshold(ctx: Context, x: Array, limit: Array, value: Array) -> Array:
    return where(x <= limit, value, x)


@converter(aten.threshold_backward.default, promote=True)
def threshold_backward(ctx: Context, grad: Array, x: Array, limit: Array) -> Array:
    return where(x <= limit, 0, grad)


@converter(aten.leaky_relu.default, promote=True)
def leaky_relu(ctx: Context, x: Array, slope: Array) -> Array:
    return where(x > 0, x, x * slope)


@converter(aten.leaky_relu_backward.default, promote=True)
def leaky_relu_backward(ctx: Context, grad: Array, x: Array, slope: Array, _: bool) -> Array:
    return where(x > 0, grad, grad * slope)


@converter(aten.hardtanh.default, promote="exact")
def hardtanh(ctx: Context, x: Array, low: Array, high: Array) -> Array:
    x = where(x <= low, low, x)
    return where(x >= high, high, x)


@converter(aten.hardtanh_backward.default, promote=True)
def hardtanh_backward(ctx: Context, grad: Array, x: Array, low: Array, high: Array) -> Array:
    return where((x <= low) | (x >= high), 0, grad)


def _relu6(x: Array) -> Array:
    return where(x <= 0, 0, where(x >= 6, 6, x))


@converter(aten.hardsigmoid.default, promote=True)
def hardsigmoid(ctx: Context, x: Array) -> Array:
    return _relu6(x + 3) / 6


@converter(aten.hardsigmoid_backward.default, promote=True)
def hardsigmoid_backward(ctx: Context, grad: Array, x: Array) -> Array:
    return where((x > -3) & (x < 3), grad / 6, 0)


@converter(aten.hardswish.default, promote=True)
def hardswish(ctx: Context, x: Array) -> Array:
    return x * _relu6(x + 3) / 6


@converter(aten.hardswish_backward.default, promote=True)
def hardswish_backward(ctx: Context, grad: Array, x: Array) -> Array:
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad))


def _gelu_tanh(x: Array) -> Array:
    return lax.tanh(_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))


@converter(aten.gelu.default, promote=True)
def gelu(ctx: Context, x: Array, *, approximate: str = "none") -> Array:
    curve = _gelu_tanh(x) if approximate == "tanh" else lax.erf(x * math.sqrt(0.5))
    return 0.5 * x * (1 + curve)


@converter(aten.gelu_backward.default, promote=True)
def gelu_backward(ctx: Context, grad: Array, x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        curve = _gelu_tanh(x)
        slope = (1 - curve * curve) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x))
    else:
        curve = lax.erf(x * math.sqrt(0.5))
        slope = _GELU_SCALE * lax.exp(-0.5 * (x * x))
    return grad * (0.5 * (1 + curve + x * slope))


@converter(aten.silu.default, promote=True)
def silu(ctx: Context, x: Array) -> Array:
    return x * lax.logistic(x)


@converter(aten.silu_backward.default, promote=True)
def silu_backward(ctx: Context, grad: Array, x: Array) -> Array:
    gate = lax.logistic(x)
    return grad * gate * (1 + x * (1 - gate))


@converter(aten.sigmoid_backward.default, promote=True)
def sigmoid_backward(ctx: Context, grad: Array, y: Array) -> Array:
    return grad * jnp.conj((1 - y) * y)


@converter(aten.tanh_backward.default, promote=True)
def tanh_backward(ctx: Context, grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y * y)


@converter(aten.elu.default, promote=True)
def elu(ctx: Context, x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    # The inner `where` keeps an overflow in the unused branch out of jax.grad's result.
    below = lax.expm1(where(x > 0, 0, x) * input_scale) * (alpha * scale)
    return where(x > 0, x * scale, below)


@converter(aten.elu_backward.default, promote=True)
def elu_backward(
    ctx: Context,
    grad: Array,
    alpha: Array,
    scale: Array,
    input_scale: Array,
    is_result: bool,
    x: Array,
) -> Array:
    slope = x + alpha * scale if is_result else alpha * scale * lax.exp(x * input_scale)
    return where(x <= 0, grad * input_scale * slope, grad * scale)


@converter(aten.softplus.default, promote=True)
def softplus(ctx: Context, x: Array, beta: Array, limit: Array) -> Array:
    linear = x * beta > limit
    return where(linear, x, lax.log1p(lax.exp(where(linear, 0, x * beta))) / beta)


@converter(aten.softplus_backward.default, promote=True)
def softplus_backward(ctx: Context, grad: Array, x: Array, beta: Array, limit: Array) -> Array:
    return where(x * beta > limit, grad, grad * lax.logistic(x * beta))


@converter(aten.mish.default, promote=True)
def mish(ctx: Context, x: Array) -> Array:
    return x * lax.tanh(jnp.logaddexp(x, 0))


@converter(aten.mish_backward.default, promote=True)
def mish_backward(ctx: Context, grad: Array, x: Array) -> Array:
    gate = lax.tanh(jnp.logaddexp(x, 0))
    return grad * (gate + x * lax.logistic(x) * (1 - gate * gate))


@converter(aten.glu.default, promote=True)
def glu(ctx: Context, x: Array, dim: int) -> Array:
    value, gate = jnp.split(x, 2, dim)
    return value * lax.logistic(gate)


@converter(aten.glu_backward.default, promote=True)
def glu_backward(ctx: Context, grad: Array, x: Array, dim: int) -> Array:
    value, gate = jnp.split(x, 2, dim)
    gate = lax.logistic(gate)
    return jnp.concatenate([grad * gate, grad * value * gate * (1 - gate)], dim)


@converter(aten.hardshrink_backward.default, aten.softshrink_backward.default, promote=True)
def shrink_backward(ctx: Context, grad: Array, x: Array, limit: Array) -> Array:
    return where((x >= -limit) & (x <= limit), 0, grad)


@converter(aten._prelu_kernel.default, promote=True)
def prelu(ctx: Context, x: Array, weight: Array) -> Array:
    return where(x > 0, x, x * weight)


@converter(aten.log_sigmoid_forward.default)
def log_sigmoid(ctx: Context, x: Array) -> tuple[Array, Array]:
    # The second result is scratch space for torch's own backward kernel, so it must be torch's.
    decay = lax.exp(-lax.abs(widen(x)))
    result = cast(where(x >= 0, 0, widen(x)) - lax.log1p(decay), x.dtype)
    return result, cast(decay, x.dtype) if ctx.out[1].shape == x.shape else full(ctx.out[1], 0)


@converter(aten.log_sigmoid_backward.default, promote=True, keep=("buffer",))
def log_sigmoid_backward(ctx: Context, grad: Array, x: Array, buffer: Array) -> Array:
    return grad * lax.logistic(-x)
