"""Dropout and its masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.registry import aten, converter

# The golden ratio's fraction, which spreads consecutive positions far apart.
_STRIDE = np.uint32(0x9E3779B9)


def keep_mask(ctx: Context, key: Array, shape: Sequence[Any], p: float) -> Array:
    """True with probability 1 - p."""
    if p >= 1:
        return jnp.zeros(shape, bool)
    return _random_words(ctx, key, shape) >= _threshold(p)


def keep_mask_at(seed: Array, positions: Sequence[Array], p: float) -> Array:
    """The same on a grid. An entry depends on its positions alone, and not on the grid's size."""
    if p >= 1:
        return jnp.zeros([len(along) for along in positions], bool)
    words = _avalanche(seed.astype(np.uint32))
    for along in positions:
        words = words[..., None]
        words = _avalanche(_avalanche(along.astype(np.uint32) * _STRIDE + words) ^ words)
    return words >= _threshold(p)


def _threshold(p: float) -> np.uint32:
    return np.uint32(min(p * 2**32, 2**32 - 1))


def _random_words(ctx: Context, key: Array, shape: Sequence[Any]) -> Array:
    size = math.prod(shape)
    if ctx.platform != "cpu" or ctx.target.sharded or not isinstance(size, int) or size >= 2**32:
        return jax.random.bits(key, shape, np.uint32)
    # On the CPU Threefry costs more than the rest of a layer's elementwise work, and does not
    # fuse. Hashing each position with both halves of the key takes five multiplies, and does.
    first, second = jax.random.key_data(key)[:2]
    words = lax.iota(np.uint32, size) * _STRIDE + first
    return _avalanche(_avalanche(words) ^ second).reshape(shape)


def _avalanche(words: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half the output bits."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = lax.mul(words ^ (words >> np.uint32(shift)), np.uint32(factor))
    return words ^ (words >> np.uint32(16))


def keep_scale(p: float) -> float:
    return 0.0 if p >= 1 else 1 / (1 - p)


@converter(aten.native_dropout.default)
def dropout(ctx: Context, x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    if train is False or p == 0:
        return x, jnp.ones(x.shape, ctx.out[1].dtype)
    mask = keep_mask(ctx, ctx.rng_key(), x.shape, p)
    return cast(_masked(x, mask, keep_scale(p)), x.dtype), cast(mask, ctx.out[1].dtype)


@converter(aten.native_dropout_backward.default)
def dropout_backward(ctx: Context, grad: Array, mask: Array, scale: float) -> Array:
    return cast(_masked(cast(grad, ctx.out.dtype), mask, scale), ctx.out.dtype)


def _masked(x: Array, mask: Array, scale: float) -> Array:
    # A product, as in torch: a NaN that is dropped stays NaN.
    x = widen(x)
    return x * jnp.where(mask, cast(scale, x.dtype), cast(0, x.dtype))
