"""Layer, RMS, group and batch normalisation. Statistics are kept in at least float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.nn.running_statistics import inverse_deviation
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.results import Results, as_results
from torch2xla.converters.sums import summed

Axes = tuple[int, ...]


def _count(ctx: Context, x: Array, axes: Axes) -> Array:
    return cast(ctx.real.count(x.shape, axes), x.dtype)


def _sum(ctx: Context, x: Array, axes: Axes) -> Array:
    return lax.expand_dims(summed(ctx, ctx.real.only(x, axes), axes), axes)


def _mean(ctx: Context, x: Array, axes: Axes) -> Array:
    return _sum(ctx, x, axes) / _count(ctx, x, axes)


def _moments(ctx: Context, x: Array, axes: Axes) -> tuple[Array, Array]:
    """Two passes, since E[x^2] - E[x]^2 cancels badly where the mean is large."""
    mean = _mean(ctx, x, axes)
    return mean, _mean(ctx, lax.square(x - mean), axes)


def _moments_in_one_pass(ctx: Context, x: Array, axes: Axes) -> tuple[Array, Array]:
    """About a typical entry, so that too little cancels for a 16-bit result to show it."""

    def entry(quarters: int) -> Array:
        starts = [n * quarters // 4 if d in axes else 0 for d, n in enumerate(x.shape)]
        limits = [starts[d] + 1 if d in axes else n for d, n in enumerate(x.shape)]
        return lax.slice(x, starts, limits)

    a, b, c = map(entry, (1, 2, 3))
    median = lax.clamp(lax.min(a, b), c, lax.max(a, b))
    sums = _two_sums(ctx, x - median, lax.square(x - median), axes)
    shift, square = (total / _count(ctx, x, axes) for total in sums)
    return median + shift, jnp.maximum(square - lax.square(shift), 0)


def _two_sums(ctx: Context, a: Array, b: Array, axes: Axes) -> tuple[Array, ...]:
    """On a GPU a long sum takes two kernels, and sums that are one op share both."""
    if not ctx.target.is_one_gpu:
        return _sum(ctx, a, axes), _sum(ctx, b, axes)
    terms, zeros = tuple(ctx.real.only(x, axes) for x in (a, b)), (cast(0, a.dtype),) * 2
    sums = lax.reduce(terms, zeros, lambda x, y: (x[0] + y[0], x[1] + y[1]), axes)
    return tuple(lax.expand_dims(total, axes) for total in sums)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def _through_statistics(ctx: Context, grad: Array, normal: Array, rstd: Array, axes: Axes) -> Array:
    """The input's gradient, given the gradient of `normal = (x - mean) * rstd`."""
    return rstd * (grad - _mean(ctx, grad, axes) - normal * _mean(ctx, grad * normal, axes))


def _trailing(x: Array, shape: Sequence[int]) -> tuple[Axes, Axes]:
    split = x.ndim - len(shape)
    return tuple(range(split, x.ndim)), tuple(range(split))


@converter(aten.native_layer_norm.default)
def layer_norm(
    ctx: Context, x: Array, shape: list[int], weight: Array | None, bias: Array | None, eps: float
) -> Results:
    x = widen(x)
    mean, variance = _moments(ctx, x, _trailing(x, shape)[0])
    rstd = lax.rsqrt(variance + eps)
    return as_results(ctx, [_affine((x - mean) * rstd, weight, bias), mean, rstd])


@converter(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    shape: list[int],
    mean: Array,
    rstd: Array,
    weight: Array | None,
    bias: Array | None,
    output_mask: list[bool],
) -> Results:
    grad, x, mean, rstd = map(widen, (grad, x, mean, rstd))
    axes, batch = _trailing(x, shape)
    normal = (x - mean) * rstd
    grad_x = _through_statistics(ctx, _affine(grad, weight, None), normal, rstd, axes)
    return as_results(ctx, [grad_x, _sum(ctx, grad * normal, batch), _sum(ctx, grad, batch)])


@converter(aten._fused_rms_norm.default)
def rms_norm(
    ctx: Context, x: Array, shape: list[int], weight: Array | None, eps: float | None
) -> Results:
    x = widen(x)
    eps = float(jnp.finfo(x.dtype).eps) if eps is None else eps
    rstd = lax.rsqrt(_mean(ctx, lax.square(x), _trailing(x, shape)[0]) + eps)
    return as_results(ctx, [_affine(x * rstd, weight, None), rstd])


@converter(aten._fused_rms_norm_backward.default)
def rms_norm_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    shape: list[int],
    rstd: Array,
    weight: Array | None,
    output_mask: list[bool],
) -> Results:
    grad, x, rstd = map(widen, (grad, x, rstd))
    axes, batch = _trailing(x, shape)
    normal, scaled = x * rstd, _affine(grad, weight, None)
    grad_x = rstd * (scaled - normal * _mean(ctx, scaled * normal, axes))
    return as_results(ctx, [grad_x, _sum(ctx, grad * normal, batch)])


def _in_groups(x: Array, groups: int) -> Array:
    """As (batch, group, channel in group, position)."""
    return widen(x).reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))


def _per_group(vector: Array | None, groups: int) -> Array | None:
    return None if vector is None else vector.reshape(1, groups, vector.size // groups, 1)


@converter(aten.native_group_norm.default)
def group_norm(
    ctx: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    eps: float,
) -> Results:
    x = _in_groups(x, groups)
    mean, variance = _moments(ctx, x, (2, 3))
    rstd = lax.rsqrt(variance + eps)
    y = _affine((x - mean) * rstd, _per_group(weight, groups), _per_group(bias, groups))
    return as_results(ctx, [y, mean, rstd])


@converter(aten.native_group_norm_backward.default)
def group_norm_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    output_mask: list[bool],
) -> Results:
    grad, x = _in_groups(grad, groups), _in_groups(x, groups)
    mean, rstd = (widen(s).reshape(batch, groups, 1, 1) for s in (mean, rstd))
    normal = (x - mean) * rstd
    scaled = _affine(grad, _per_group(weight, groups), None)
    grad_x = _through_statistics(ctx, scaled, normal, rstd, (2, 3))
    return as_results(ctx, [grad_x, _sum(ctx, grad * normal, (0, 3)), _sum(ctx, grad, (0, 3))])


def _per_channel(vector: Any, x: Array) -> Any:
    if vector is None:
        return None
    return cast(vector, x.dtype).reshape((1, x.shape[1]) + (1,) * (x.ndim - 2))


def _all_but_channels(x: Array) -> Axes:
    return (0, *range(2, x.ndim))


def batch_norm_values(
    ctx: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: float,
    eps: float,
    moments: Callable[..., tuple[Array, Array]] = _moments,
) -> Results:
    """The output, the mean, the inverse deviation and the new running statistics, unshaped."""
    is_narrow_on_gpu = ctx.target.is_one_gpu and x.dtype.itemsize == 2
    if is_narrow_on_gpu and x.size and not ctx.real.axes:
        moments = _moments_in_one_pass
    x = widen(x)
    scale, shift, old_mean, old_var = (
        _per_channel(v, x) for v in (weight, bias, running_mean, running_var)
    )
    axes = _all_but_channels(x)
    mean, variance = moments(ctx, x, axes) if training else (old_mean, old_var)
    rstd = lax.rsqrt(variance + eps) if training else inverse_deviation(ctx, variance, eps)
    y = _affine(x - mean, _affine(rstd, scale, None), shift)
    if not training or old_mean is None:
        return y, mean, rstd, old_mean, old_var
    unbiased = variance * (_count(ctx, x, axes) / (_count(ctx, x, axes) - 1))
    new_mean = momentum * mean + (1 - momentum) * old_mean
    return y, mean, rstd, new_mean, momentum * unbiased + (1 - momentum) * old_var


def _updates_in_place(
    ctx: Context, x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *_: Any
) -> str | None:
    return "it writes its running statistics in place" if training and mean is not None else None


# cuDNN's is the ordinary one with a workspace.
@converter(aten.native_batch_norm.default, aten.cudnn_batch_norm.default, rejects=_updates_in_place)
def batch_norm(ctx: Context, *args: Any) -> Results:
    return as_results(ctx, batch_norm_values(ctx, *args)[:3])


@converter(aten._native_batch_norm_legit_functional.default)
def batch_norm_functional(ctx: Context, *args: Any) -> Results:
    return as_results(ctx, batch_norm_values(ctx, *args))


@converter(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    ctx: Context, x: Array, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Results:
    return batch_norm(ctx, x, weight, bias, None, None, training, momentum, eps)


@converter(aten._native_batch_norm_legit_no_training.default)
def batch_norm_inference(
    ctx: Context, x: Array, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float
) -> Results:
    return batch_norm(ctx, x, weight, bias, mean, var, False, momentum, eps)


@converter(aten.native_batch_norm_backward.default, aten.batch_norm_backward.default)
def batch_norm_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    saved_mean: Array | None,
    saved_rstd: Array | None,
    training: bool,
    eps: float,
    *_: Any,
    sums: tuple[Array, Array] | None = None,
) -> Results:
    """`sums` are the weight's and the bias's gradients, if a kernel has found them."""
    grad, x, axes = widen(grad), widen(x), _all_but_channels(x)
    if training:
        mean, rstd = _per_channel(saved_mean, x), _per_channel(saved_rstd, x)
    else:
        mean, rstd = _per_channel(running_mean, x), lax.rsqrt(_per_channel(running_var, x) + eps)
    normal = (x - mean) * rstd
    grad_weight, grad_bias = sums or _two_sums(ctx, grad * normal, grad, axes)
    if training:
        grad = (
            grad - grad_bias / _count(ctx, x, axes) - normal * (grad_weight / _count(ctx, x, axes))
        )
    grad_x = grad * _affine(rstd, _per_channel(weight, x), None)
    return as_results(ctx, [grad_x, grad_weight, grad_bias])


@converter(aten.cudnn_batch_norm_backward.default)
def cudnn_batch_norm_backward(ctx: Context, x: Array, grad: Array, *args: Any) -> Any:
    weight, running_mean, running_var, mean, rstd, eps, _workspace = args
    return batch_norm_backward(
        ctx, grad, x, weight, running_mean, running_var, mean, rstd, True, eps
    )
