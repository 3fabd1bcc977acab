"""Random distributions. They follow torch's seed and distributions, with JAX's own bits."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.arrays import broadcast, full, is_empty, where
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, is_complex, is_float, jax_dtype, widen, widened
from torch2xla.converters.registry import aten, converter, prims


def _own_generator(*args: Any, **kwargs: Any) -> str | None:
    given = kwargs.get("generator") is not None or any(isinstance(a, torch.Generator) for a in args)
    return "it draws from a torch.Generator of its own" if given else None


def _sampler(*ops: Any, **options: Any) -> Any:
    return converter(*ops, rejects=_own_generator, **options)


def _real_dtype(ctx: Context) -> np.dtype:
    dtype = ctx.out.dtype
    return widened(dtype) if is_float(dtype) else np.dtype(np.float32)


def _unit(ctx: Context, dtype: Any = None) -> Array:
    return jax.random.uniform(ctx.rng_key(), ctx.out.shape, dtype or _real_dtype(ctx))


def _exponential(ctx: Context, shape: Any, dtype: Any) -> Array:
    # Never zero, since callers divide by it and take its logarithm.
    u = jax.random.uniform(ctx.rng_key(), shape, dtype)
    return -lax.log1p(-(u + float(jnp.finfo(dtype).eps) / 2))


@_sampler(aten.rand.default, aten.rand.generator, aten.rand_like.default, aten.rand_like.generator)
def rand(ctx: Context, _: Any) -> Array:
    return uniform(ctx, None, 0, 1)


@_sampler(aten.uniform.default)
def uniform(ctx: Context, _: Any, low: float, high: float, **__: Any) -> Array:
    dtype = np.finfo(ctx.out.dtype).dtype if is_complex(ctx.out.dtype) else ctx.out.dtype

    def draw() -> Array:
        value = cast(low + _unit(ctx, widened(dtype)) * (high - low), dtype)
        # Rounding can reach the upper bound, which is excluded.
        return where(value == cast(high, dtype), cast(low, dtype), value)

    return lax.complex(draw(), draw()) if is_complex(ctx.out.dtype) else draw()


@_sampler(prims.uniform.default)
def primitive_uniform(ctx: Context, _: Any, *, low: float, high: float, **__: Any) -> Array:
    return uniform(ctx, None, low, high)


@_sampler(
    aten.randn.default, aten.randn.generator, aten.randn_like.default, aten.randn_like.generator
)
def randn(ctx: Context, _: Any) -> Array:
    return normal(ctx, 0, 1)


@_sampler(
    aten.normal.Tensor_Tensor,
    aten.normal.Tensor_float,
    aten.normal.float_Tensor,
    aten.normal.float_float,
)
def normal(ctx: Context, mean: Any, std: Any, *_: Any, **__: Any) -> Array:
    dtype = widened(ctx.out.dtype)
    if hasattr(std, "dtype"):
        ctx.check(std >= 0, RuntimeError, "normal expects all elements of std >= 0.0")
    noise = jax.random.normal(ctx.rng_key(), ctx.out.shape, dtype)
    return cast(noise * cast(std, dtype) + cast(mean, dtype), ctx.out.dtype)


@_sampler(aten.normal_functional.default, prims.normal.default)
def normal_like(ctx: Context, _: Any, mean: Any, std: Any, **__: Any) -> Array:
    return normal(ctx, mean, std)


@_sampler(aten.log_normal.default)
def log_normal(ctx: Context, x: Array, mean: float, std: float, **_: Any) -> Array:
    noise = jax.random.normal(ctx.rng_key(), x.shape, _real_dtype(ctx))
    return cast(lax.exp(noise * std + mean), x.dtype)


@_sampler(aten.exponential.default)
def exponential(ctx: Context, x: Array, rate: float, **_: Any) -> Array:
    return cast(_exponential(ctx, x.shape, _real_dtype(ctx)) / rate, x.dtype)


@_sampler(aten.cauchy.default)
def cauchy(ctx: Context, x: Array, median: float, sigma: float, **_: Any) -> Array:
    noise = jax.random.cauchy(ctx.rng_key(), x.shape, _real_dtype(ctx))
    return cast(median + sigma * noise, x.dtype)


@_sampler(aten.geometric.default)
def geometric(ctx: Context, x: Array, p: float, **_: Any) -> Array:
    return cast(lax.ceil(_exponential(ctx, x.shape, _real_dtype(ctx)) / -math.log1p(-p)), x.dtype)


@_sampler(aten.randint.low, aten.randint.low_generator, dynamic=("low", "high"))
def randint(ctx: Context, low: Any, high: Any, *_: Any) -> Array:
    narrow = all(isinstance(n, int) and abs(n) < 2**31 for n in (low, high))
    dtype = jax_dtype(torch.int32 if narrow else torch.int64)
    draws = jax.random.randint(
        ctx.rng_key(), ctx.out.shape, cast(low, dtype), cast(high, dtype), dtype
    )
    return cast(draws, ctx.out.dtype)


@_sampler(aten.randint.default, aten.randint.generator, dynamic=("high",))
def randint_below(ctx: Context, high: Any, size: Any) -> Array:
    return randint(ctx, 0, high)


@_sampler(
    aten.randint_like.low_dtype, aten.randint_like.low_generator_dtype, getattr(aten.random, "from")
)
def randint_like(ctx: Context, x: Array, low: Any, high: Any, **_: Any) -> Array:
    if high is None:
        # Up to the greatest whole number that the dtype holds along with all below it.
        whole = 2 ** (jnp.finfo(x.dtype).nmant + 1) if is_float(x.dtype) else None
        high = 1 + (whole or (1 if x.dtype == np.bool_ else min(jnp.iinfo(x.dtype).max, 2**63 - 2)))
    return randint(ctx, low, high)


@_sampler(
    aten.randint_like.default,
    aten.randint_like.generator,
    aten.randint_like.Tensor,
    aten.randint_like.Tensor_generator,
    aten.random.default,
    aten.random.to,
)
def randint_like_below(ctx: Context, x: Array, high: Any = None, **_: Any) -> Array:
    return randint_like(ctx, x, 0, high)


@_sampler(aten.randperm.default, aten.randperm.generator)
def randperm(ctx: Context, count: Any) -> Array:
    return jax.random.permutation(ctx.rng_key(), lax.iota(ctx.out.dtype, ctx.out.shape[0]))


@_sampler(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(ctx: Context, x: Array, p: Any = None, **_: Any) -> Array:
    p = x if p is None else p
    if hasattr(p, "dtype"):
        message = "Expected p_in >= 0 && p_in <= 1 to be true, but got false."
        ctx.check((p >= 0) & (p <= 1), RuntimeError, message, asserts=True)
    return cast(_unit(ctx) < cast(p, _real_dtype(ctx)), x.dtype)


@_sampler(aten.multinomial.default)
def multinomial(ctx: Context, weights: Array, count: int, replacement: bool, **_: Any) -> Array:
    weights = widen(weights)
    message = "probability tensor contains either `inf`, `nan` or element < 0"
    ctx.check((weights >= 0) & (weights < np.inf), RuntimeError, message, asserts=True)
    message = "invalid multinomial distribution (sum of probabilities <= 0)"
    ctx.check(weights.sum(-1) > 0, RuntimeError, message, asserts=True)
    if is_empty(ctx.out):
        return full(ctx.out, 0)
    if count == 1 or not replacement:
        # The first finishers in a race of exponential clocks are a sample without replacement.
        speeds = weights / _exponential(ctx, weights.shape, weights.dtype)
        return cast(lax.top_k(speeds, count)[1], ctx.out.dtype)
    # A parallel sum may wobble over a zero weight, which must stay impossible to draw.
    axis = weights.ndim - 1
    bounds = lax.cummax(where(weights > 0, lax.cumsum(weights, axis), 0), axis)
    points = (1 - _unit(ctx, weights.dtype)) * bounds[..., -1:]
    search = jax.vmap(jnp.searchsorted) if weights.ndim == 2 else jnp.searchsorted
    return cast(search(bounds, points), ctx.out.dtype)


def _threefry_key(ctx: Context) -> Array:
    """JAX's rejection samplers take only this kind of key."""
    bits = jax.random.bits(ctx.rng_key(), (2,), np.uint32)
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


@_sampler(aten.poisson.default, promote=True)
def poisson(ctx: Context, rate: Array, generator: None = None) -> Array:
    message = "invalid Poisson rate, expected rate to be non-negative"
    ctx.check(rate >= 0, RuntimeError, message, asserts=True)
    rate = where((rate >= 0) & (rate < np.inf), rate, 0)
    # JAX samples in float32, which is too coarse for a large rate. There the skew-corrected normal
    # approximation errs less.
    large = rate > 1e4
    z = jax.random.normal(ctx.rng_key(), rate.shape, rate.dtype)
    approximate = lax.round(rate + lax.sqrt(rate) * z + (z * z - 1) / 6)
    exact = jax.random.poisson(_threefry_key(ctx), where(large, 0, rate))
    return where(large, approximate, cast(exact, rate.dtype))


@_sampler(aten.binomial.default, promote=True)
def binomial(ctx: Context, count: Array, p: Array, generator: None = None) -> Array:
    count, p = broadcast(jnp.maximum(count, 0), ctx.out.shape), jnp.clip(p, 0, 1)
    return jax.random.binomial(_threefry_key(ctx), count, p, dtype=count.dtype)


@_sampler(aten._standard_gamma.default, promote=True)
def standard_gamma(ctx: Context, shape: Array, generator: None = None) -> Array:
    sample = jax.random.gamma(_threefry_key(ctx), shape, dtype=shape.dtype)
    return jnp.maximum(sample, float(jnp.finfo(ctx.out.dtype).tiny))


@converter(aten._standard_gamma_grad.default, promote=True)
def standard_gamma_grad(ctx: Context, shape: Array, sample: Array) -> Array:
    return lax.random_gamma_grad(shape, sample)


@_sampler(aten._sample_dirichlet.default, promote=True)
def sample_dirichlet(ctx: Context, alpha: Array, generator: None = None) -> Array:
    sample = jax.nn.softmax(jax.random.loggamma(_threefry_key(ctx), alpha, dtype=alpha.dtype))
    limits = jnp.finfo(ctx.out.dtype)
    return jnp.clip(sample, float(limits.tiny), 1 - float(limits.epsneg))


@_sampler(aten.rrelu_with_noise_functional.default)
def rrelu(
    ctx: Context, x: Array, noise: Array, low: float, high: float, training: bool, generator: None
) -> tuple[Array, Array]:
    if not training:
        return where(x > 0, x, x * ((low + high) / 2)), noise
    slopes = jax.random.uniform(ctx.rng_key(), x.shape, widened(x.dtype), low, high)
    noise = where(x <= 0, cast(slopes, x.dtype), 1)
    return x * noise, noise
