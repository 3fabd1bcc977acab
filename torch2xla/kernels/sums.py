"""Sums over many rows: a batch norm's statistics, a bias's gradient, and a gradient's norm."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from torch2xla.converters import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.nn import normalization
from torch2xla.converters.results import Results, as_results
from torch2xla.converters.spatial.channels import channels_last
from torch2xla.graph.ops import arguments
from torch2xla.graph.spec import spec_of
from torch2xla.kernels.calls import Call, Extent, kernel
from torch2xla.kernels.nodes import are_floats, extents_of, unfilled

aten = torch.ops.aten

BATCH_NORM = aten._native_batch_norm_legit_functional.default
BATCH_NORM_BACKWARD = aten.native_batch_norm_backward.default
# XLA is as quick over fewer entries, or fewer columns.
MIN_SIZE, MIN_COLUMNS = 2**14, 16
# The rows are summed in slabs of about so many entries, which the threads share.
SLAB, MAX_SLABS = 2**15, 256


def column_sums(
    a: Array, b: Array, first: Any = 0, second: Any = 0, rows: Extent | None = None
) -> list[Array]:
    """Over all but the last axis: the sums of `a - first` and `(a - first) * (b - second)`."""
    call, width = Call("column_sums"), a.shape[-1]
    slabs = max(1, min(a.size // SLAB, a.size // width // 16, MAX_SLABS))
    for x in (a, b):
        call.add_matrix(x.reshape(-1, width), rows)
    for centre in (first, second):
        call.inputs.append(jnp.broadcast_to(cast(centre, np.float32).ravel(), (width,)))
        call.add_output((slabs, width), np.float32)
    call.add(slabs)
    return [lax.reduce_sum(sums, (0,)) for sums in call.run()]


@kernel
def sum_of_rows(ctx: Context, x: Array, width: int, rows: Extent | None) -> Array:
    x = x.reshape(-1, width)
    return cast(column_sums(x, x, rows=rows)[0], ctx.out.dtype).reshape(ctx.out.shape)


@kernel
def whole_norm(ctx: Context, x: Array, order: Any, width: int) -> Array:
    x = lax.transpose(x, order).reshape(-1, width)
    return cast(lax.sqrt(column_sums(x, x)[1].sum()), ctx.out.dtype).reshape(ctx.out.shape)


def choose_sum(node: fx.Node) -> None:
    x: Any = node.args[0]
    spec, dims = spec_of(x), arguments(node)["dim"]
    if not (are_floats(node, x) and dims and spec.numel >= MIN_SIZE):
        return
    count, leading = len(dims), list(range(len(dims)))
    width = math.prod(spec.shape[count:])
    is_leading = sorted(dim % spec.ndim for dim in dims) == leading
    is_narrowed = spec_of(node).dtype != spec.dtype
    if is_leading and width >= MIN_COLUMNS and spec.is_contiguous and not is_narrowed:
        x, told = unfilled(x, leading)
        rows = Extent.joined([told.get(d, Extent.whole(spec.shape[d])) for d in leading])
        node.target, node.args, node.kwargs = sum_of_rows, (x, width, rows), {}


def choose_norm(node: fx.Node) -> None:
    named = arguments(node)
    if not are_floats(node, x := named["self"]) or named["ord"] != 2 or named["dim"] is not None:
        return
    spec = spec_of(x)
    if spec.numel >= MIN_SIZE and (width := math.gcd(spec.numel, 256)) >= MIN_COLUMNS:
        node.target, node.args, node.kwargs = whole_norm, (x, spec.dim_order, width), {}


@kernel
def batch_norm_training(ctx: Context, rows: Extent, *args: Any) -> Results:
    def moments(ctx: Context, x: Array, axes: Any) -> tuple[Array, Array]:
        count, last = cast(math.prod(rows.real), np.float32), channels_last(x)
        mean = column_sums(last, last, rows=rows)[0] / count
        variance = column_sums(last, last, mean, mean, rows)[1] / count
        return lax.expand_dims(mean, axes), lax.expand_dims(variance, axes)

    return as_results(ctx, partial(normalization.batch_norm_values, moments=moments)(ctx, *args))


@kernel
def batch_norm_gradients(ctx: Context, rows: Extent, grad: Array, x: Array, *args: Any) -> Results:
    mean, rstd = args[3:5]
    total, moment = column_sums(channels_last(grad), channels_last(x), 0, mean, rows)
    shape = (1, -1, *[1] * (x.ndim - 2))
    sums = (moment * widen(rstd)).reshape(shape), total.reshape(shape)
    return normalization.batch_norm_backward(ctx, grad, x, *args, sums=sums)


def choose_batch_norm(node: fx.Node, has_convolutions: bool) -> None:
    """Where the channels are last already: in a matrix, or among convolutions."""
    named, told = arguments(node), extents_of(node)
    x, is_training = named["input"], named.get("training", named.get("train"))
    if not (are_floats(x) and is_training) or any(isinstance(n, fx.Node) for n in node.args[-2:]):
        return
    spec = spec_of(x)
    if spec.numel < MIN_SIZE or spec.shape[1] < MIN_COLUMNS:
        return
    others = [d for d in range(spec.ndim) if d != 1]
    rows = Extent.joined([told.get(d, Extent.whole(spec.shape[d])) for d in others])
    if spec.ndim == 2 or has_convolutions:
        op = batch_norm_training if node.target is BATCH_NORM else batch_norm_gradients
        node.target, node.args = op, (rows, *named.values())
