"""Products with integer weights, as torchao's quantized layers make them."""

from __future__ import annotations

from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.linalg import narrow
from torch2xla.converters.linalg.matmul import by_weight_as_stored, contract
from torch2xla.converters.registry import aten, converter
from torch2xla.graph import ops

_BY_ROWS = (((1,), (1,)), ((), ()))


@converter(aten._int_mm.default)
def int_mm(ctx: Context, a: Array, b: Array) -> Array:
    if ctx.platform == "cuda" or a.dtype != b.dtype:
        return contract(cast(a, np.int32), cast(b, np.int32))
    return by_weight_as_stored(ctx, a, b, np.int32)


def _by_integers(
    ctx: Context, x: Array, weight: Array, zero: Array | None = None, scale: Array | None = None
) -> Array:
    """`x @ ((weight - zero) * scale).T`, widened."""
    group = weight.shape[1] // scale.shape[1] if scale is not None else narrow.VECTOR
    if (
        ctx.target.folds_rows
        and x.shape[0] == 1
        and (width := narrow.slice_width(weight.shape, group))
    ):
        return narrow.row_by_weight(x, weight, zero, scale, width)
    if scale is not None:
        groups = cast(weight, scale.dtype).reshape(*scale.shape, group)
        groups = groups if zero is None else groups - zero[..., None]
        weight = (groups * scale[..., None]).reshape(weight.shape)
    return lax.dot_general(widen(x), cast(weight, np.float32), _BY_ROWS)


@converter(ops.quantized_linear)
def quantized_linear(
    ctx: Context, x: Array, weight: Array, zero: Any, scale: Any, bias: Array | None
) -> Array:
    zero, scale = (v if v is None else v.reshape(weight.shape[0], -1) for v in (zero, scale))
    y = _by_integers(ctx, x, weight.reshape(ctx.out.shape[1], -1), zero, scale)
    return cast(y if bias is None else y + widen(bias), ctx.out.dtype)


@converter(aten._weight_int8pack_mm.default)
def int8_linear(ctx: Context, x: Array, weight: Array, scales: Array) -> Array:
    return cast(_by_integers(ctx, x, weight) * widen(scales), ctx.out.dtype)


def _unknown_packing(ctx: Context, *_: Any) -> str | None:
    is_known = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return None if is_known else "torch's packing of 4-bit weights is known only for x86"


@converter(aten._weight_int4pack_mm_for_cpu.default, rejects=_unknown_packing)
def int4_linear(
    ctx: Context, x: Array, packed: Array, group: int, scales_and_zeros: Array
) -> Array:
    """torch packs the outputs in blocks of four vectors, each as (input, half the outputs).

    A byte holds an output of the block's first half, and above it one of the second half. In a
    last, partial block it holds two neighbours.
    """
    block = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32
    (count, _), depth, x = packed.shape, x.shape[1], widen(x)
    whole, parts = count - count % block, []
    if whole:
        blocks = packed[:whole].reshape(-1, depth, block // 2)
        factors = widen(scales_and_zeros[:, :whole])
        is_folded = ctx.target.folds_rows and x.shape[0] == 1
        parts.append((_row_by_nibbles if is_folded else _by_nibbles)(x, blocks, factors))
    if whole < count:
        pairs = packed[whole:].reshape(depth, -1, 1).swapaxes(0, 1)
        parts.append(_by_nibbles(x, pairs, widen(scales_and_zeros[:, whole:])))
    return cast(jnp.concatenate(parts, 1), ctx.out.dtype)


def _nibbles(packed: Array) -> tuple[Array, Array]:
    return cast(packed & 15, np.float32) - 8, cast(packed >> 4, np.float32) - 8


def _by_nibbles(x: Array, blocks: Array, factors: Array) -> Array:
    groups, count, _ = factors.shape
    levels = jnp.concatenate(_nibbles(blocks.swapaxes(0, 1)), 2).reshape(groups, -1, count)
    weight = levels * factors[:, None, :, 0] + factors[:, None, :, 1]
    return contract(x, weight.reshape(-1, count))


def _row_by_nibbles(x: Array, blocks: Array, factors: Array) -> Array:
    """As `narrow` does. Every size of group is a multiple of its number of slices."""
    (groups, count, _), step, half = factors.shape, narrow.MAX_SLICES, blocks.shape[2]
    runs, inputs = blocks.reshape(-1, x.shape[1] // step, step * half), x.reshape(-1, step)
    terms = [
        [levels * inputs[:, i, None] for levels in _nibbles(runs[..., i * half : (i + 1) * half])]
        for i in range(step)
    ]
    sums = lax.optimization_barrier([reduce(lax.add, side) for side in zip(*terms, strict=True)])
    by_group = jnp.concatenate(sums, 2).swapaxes(0, 1).reshape(groups, -1, count)
    scaled = (by_group * factors[:, None, :, 0]).reshape(-1, count)
    ones = lax.optimization_barrier(jnp.ones((1, scaled.shape[0]), x.dtype))
    return contract(ones, scaled) + contract(x.reshape(groups, -1).sum(1)[None], factors[..., 1])
