"""Losses and their backward ops. Those not here are composites of other ops."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen, widened
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.results import as_results
from torch2xla.converters.spatial.windows import pull_back
from torch2xla.converters.sums import summed

NONE, MEAN, SUM = range(3)


def _count(ctx: Context, x: Any) -> Array:
    return cast(ctx.real.count(x.shape, range(len(x.shape))), widened(x.dtype))


def _reduced(ctx: Context, loss: Array, reduction: int) -> Array:
    if reduction == NONE:
        return loss
    total = summed(ctx, ctx.real.only(loss, range(loss.ndim)), range(loss.ndim))
    return total / cast(_count(ctx, loss), loss.dtype) if reduction == MEAN else total


def _chained(ctx: Context, slope: Array, grad: Array, reduction: int) -> Array:
    """The gradient of `_reduced(loss)`, given each element's derivative."""
    if reduction == MEAN:
        grad = grad / cast(_count(ctx, ctx.out), grad.dtype)
    return jnp.broadcast_to(slope * grad, ctx.out.shape)


def _class_weights(
    x: Array, target: Array, weight: Array | None, ignore_index: int
) -> tuple[int, Array, Array, Array]:
    """The class axis; and with it kept as size one, the targets, which count, and their weights."""
    axis = min(1, x.ndim - 1)
    if target.dtype == np.uint8:
        target = target.astype(np.int32)
    target = target.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    counted = target != cast(ignore_index, target.dtype)
    scale = jnp.ones((), x.dtype) if weight is None else widen(weight).at[target].get(mode="clip")
    return axis, target, counted, jnp.where(counted, scale, 0)


@converter(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    ctx: Context, x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    axis, target, counted, scale = _class_weights(widen(x), target, weight, ignore_index)
    valid = (target >= 0) & (target < ctx.real.count(x.shape, [axis]))
    ctx.check(valid | ~counted, IndexError, "Target is out of bounds.", asserts=True)
    picked = widen(jnp.take_along_axis(x, target, axis, mode="clip"))
    loss, total = jnp.where(counted, -picked * scale, 0), summed(ctx, scale, range(scale.ndim))
    if reduction == NONE:
        loss, total = loss.squeeze(axis), total if x.ndim == 1 else jnp.zeros_like(total)
    else:
        loss = summed(ctx, loss, range(loss.ndim))
        loss = loss / total if reduction == MEAN else loss
    return cast(loss, x.dtype), cast(total, x.dtype)


@converter(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    total_weight: Array,
) -> Array:
    axis, target, counted, scale = _class_weights(widen(x), target, weight, ignore_index)
    grad = widen(grad).reshape(target.shape if reduction == NONE else ())
    if reduction == MEAN:
        grad = grad / widen(total_weight)
    # A comparison fuses into the softmax gradient that follows; a scatter would not.
    label = jnp.where(counted, target, -1).astype(np.int32)
    hit = lax.broadcasted_iota(np.int32, x.shape, axis) == label
    return jnp.where(hit, cast(-grad * scale, x.dtype), 0)


@converter(aten.mse_loss.default, promote=True)
def mse_loss(ctx: Context, x: Array, target: Array, reduction: int) -> Array:
    return _reduced(ctx, lax.square(x - target), reduction)


@converter(aten.mse_loss_backward.default, promote=True)
def mse_loss_backward(ctx: Context, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    # torch divides by the size of the input, which the target may outgrow by broadcasting.
    scale = 2 / _count(ctx, x) if reduction == MEAN else 2
    return scale * (x - target) * grad


@converter(aten.smooth_l1_loss.default, promote=True)
def smooth_l1_loss(ctx: Context, x: Array, target: Array, reduction: int, beta: float) -> Array:
    gap = jnp.abs(x - target)
    loss = jnp.where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta) if beta else gap
    return _reduced(ctx, loss, reduction)


@converter(aten.smooth_l1_loss_backward.default, promote=True)
def smooth_l1_loss_backward(
    ctx: Context, grad: Array, x: Array, target: Array, reduction: int, beta: float
) -> Array:
    gap = x - target
    return _chained(ctx, jnp.clip(gap / beta, -1, 1) if beta else jnp.sign(gap), grad, reduction)


@converter(aten.huber_loss.default, promote=True)
def huber_loss(ctx: Context, x: Array, target: Array, reduction: int, delta: float) -> Array:
    gap = jnp.abs(x - target)
    return _reduced(
        ctx, jnp.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta)), reduction
    )


@converter(aten.huber_loss_backward.default, promote=True)
def huber_loss_backward(
    ctx: Context, grad: Array, x: Array, target: Array, reduction: int, delta: float
) -> Array:
    return _chained(ctx, jnp.clip(x - target, -delta, delta), grad, reduction)


def _like(other: Array, x: Array) -> Array:
    """Binary cross entropy ignores dimensions of size one."""
    return other.reshape(x.shape) if other.size == x.size else other


def _floored(log: Array) -> Array:
    return jnp.where(log < -100, -100, log)


@converter(aten.binary_cross_entropy.default, promote=True)
def binary_cross_entropy(
    ctx: Context, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    for name, values in (("input", x), ("target", target)):
        message = f"all elements of {name} should be between 0 and 1"
        ctx.check((values >= 0) & (values <= 1), RuntimeError, message, asserts=True)
    target = _like(target, x)
    loss = (target - 1) * _floored(jnp.log1p(-x)) - target * _floored(jnp.log(x))
    return _reduced(ctx, loss if weight is None else loss * weight, reduction)


@converter(aten.binary_cross_entropy_backward.default, promote=True)
def binary_cross_entropy_backward(
    ctx: Context, grad: Array, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    slope = (x - _like(target, x)) / jnp.maximum((1 - x) * x, float(np.float32(1e-12)))
    return _chained(ctx, slope if weight is None else slope * weight, grad, reduction)


@converter(aten.binary_cross_entropy_with_logits.default, promote=True)
def binary_cross_entropy_with_logits(
    ctx: Context,
    x: Array,
    target: Array,
    weight: Array | None,
    pos_weight: Array | None,
    reduction: int,
) -> Array:
    log_sigmoid = jax.nn.log_sigmoid(x)
    if pos_weight is not None:
        log_sigmoid *= (pos_weight - 1) * target + 1
    loss = (1 - target) * x - log_sigmoid
    return _reduced(ctx, loss if weight is None else loss * weight, reduction)


def _rows(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(1, x.size)


def _check_classes(ctx: Context, x: Array, target: Array, least: int) -> None:
    in_range = (target >= least) & (target < _rows(x).shape[1])
    ctx.check(in_range, RuntimeError, "target out of range", asserts=True)


def _multi_margin(
    ctx: Context, x: Array, target: Array, p: Any, margin: Any, weight: Array | None, reduction: int
) -> Array:
    x, target = _rows(x), target.reshape(target.size, 1)
    excess = margin - jnp.take_along_axis(x, target, 1, mode="clip") + x
    counted = (excess > 0) & (jnp.arange(x.shape[1]) != target)
    terms = jnp.where(counted, excess if p == 1 else excess * excess, 0)
    if weight is not None:
        terms *= widen(weight).reshape(-1).at[target].get(mode="clip")
    return _reduced(ctx, terms.mean(1), reduction)


@converter(aten.multi_margin_loss.default)
def multi_margin_loss(
    ctx: Context, x: Array, target: Array, p: Any, margin: Any, weight: Array | None, reduction: int
) -> Array:
    _check_classes(ctx, x, target, 0)
    loss = _multi_margin(ctx, widen(x), target, p, margin, weight, reduction)
    return cast(loss, x.dtype).reshape(ctx.out.shape)


@converter(aten.multi_margin_loss_backward.default)
def multi_margin_loss_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    target: Array,
    p: Any,
    margin: Any,
    weight: Array | None,
    reduction: int,
) -> Array:
    def loss(x: Array) -> Array:
        return _multi_margin(ctx, x, target, p, margin, weight, reduction).reshape(grad.shape)

    return cast(pull_back(loss, widen(x), widen(grad)), x.dtype)


def _multilabel_margin(
    ctx: Context, x: Array, target: Array, reduction: int
) -> tuple[Array, Array]:
    x, target = _rows(x), _rows(target)
    # A row's labels end at its first negative entry.
    listed = (jnp.cumsum(target < 0, 1) == 0)[:, :, None]
    is_target = (listed & (target[:, :, None] == jnp.arange(x.shape[1]))).any(1)
    excess = 1 - jnp.take_along_axis(x, target, 1, mode="clip")[:, :, None] + x[:, None, :]
    terms = jnp.where(listed & ~is_target[:, None, :] & (excess > 0), excess, 0)
    return _reduced(ctx, terms.sum(1).mean(1), reduction), is_target


@converter(aten.multilabel_margin_loss_forward.default)
def multilabel_margin_loss(
    ctx: Context, x: Array, target: Array, reduction: int
) -> tuple[Array, ...]:
    _check_classes(ctx, x, target, -1)
    return as_results(ctx, _multilabel_margin(ctx, widen(x), target, reduction))


@converter(aten.multilabel_margin_loss_backward.default)
def multilabel_margin_loss_backward(
    ctx: Context, grad: Array, x: Array, target: Array, reduction: int, is_target: Array
) -> Array:
    def loss(x: Array) -> Array:
        return _multilabel_margin(ctx, x, target, reduction)[0].reshape(grad.shape)

    return cast(pull_back(loss, widen(x), widen(grad)), x.dtype)
