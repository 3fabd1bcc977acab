"""flex_attention and its backward, with the score and mask functions mapped over all positions.

As in eager, the mask function alone decides what is masked: the lists of blocks are not read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch import fx

from torch2xla.converters.attention import forms
from torch2xla.converters.attention.rows import Block, is_long, over_rows
from torch2xla.converters.context import NO_FAILURE, Context
from torch2xla.converters.dtypes import cast, jax_dtype, widen
from torch2xla.converters.reductions.reduction import reduce_max
from torch2xla.converters.registry import OpName, converter, higher_order
from torch2xla.converters.results import as_results
from torch2xla.graph.ops import placeholders
from torch2xla.graph.spec import spec_of

Values = Sequence[Any]

# The op gives logarithms in base two.
_LN2 = math.log(2)


def _everywhere(
    ctx: Context,
    body: fx.Graph,
    scores: Array,
    block: Block,
    before: Values,
    after: Values,
    buffers: Values,
) -> tuple[Array, Array]:
    """`body(*before, batch, head, query, key, *after, *buffers)[0]` and its failure, everywhere."""
    dtypes = [
        jax_dtype(spec_of(p).dtype) for p in placeholders(body)[: 4 + len(before) + len(after)]
    ]

    def one(before: Values, position: Values, after: Values) -> tuple[Array, Array]:
        scalars = map(cast, [*before, *position, *after], dtypes)
        results, failure = ctx.call(body, [*scalars, *buffers])
        return jnp.reshape(results[0], ()), jnp.asarray(failure, np.int32)

    mapped = one
    for axis in reversed(range(4)):
        mapped = jax.vmap(mapped, (0, [0 if a == axis else None for a in range(4)], 0))
    batch, head, _, key = (lax.iota(np.int32, size) for size in scores.shape)
    return mapped(before, [batch, head, block.positions, key], after)


def _per_query_head(x: Array, query: Array) -> Array:
    x = jnp.repeat(x, query.shape[1] // x.shape[1], 1)
    return jnp.broadcast_to(x, (query.shape[0], *x.shape[1:]))


def _product(formula: str, a: Array, b: Array) -> Array:
    return jnp.einsum(formula, cast(a, b.dtype), b, preferred_element_type=widen(b).dtype)


def _over_rows(ctx: Context, body: Callable[[Block], Any], query: Array) -> Any:
    limit = forms.SCORE_ROWS if ctx.platform in forms.ACCELERATORS else None
    with forms.scope(ctx, "blocks" if is_long(query.shape[2], limit) else "whole"):
        return over_rows(body, query, limit)


@converter(higher_order.flex_attention)
def flex_attention(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    score_mod: fx.Graph,
    block_mask: Values,
    scale: float,
    kernel_options: Any,
    score_buffers: Values = (),
    mask_buffers: Values = (),
) -> tuple[Array, ...]:
    keys, values = (_per_query_head(x, query) for x in (key, value))

    def body(block: Block) -> tuple[Any, None]:
        raw = _product("bhqd,bhkd->bhqk", block.of(query), keys) * scale
        scores, failures = _everywhere(ctx, score_mod, raw, block, [raw], [], score_buffers)
        mask, mask_failures = _everywhere(ctx, block_mask[-1], raw, block, [], [], mask_buffers)
        scores = jnp.where(cast(mask, np.bool_), cast(scores, raw.dtype), -np.inf)
        top = lax.stop_gradient(reduce_max(scores, (3,)))
        all_masked = top == -np.inf
        weights = jnp.exp(scores - jnp.where(all_masked, 0, top)[..., None])
        total = jnp.where(all_masked, 1, weights.sum(-1))
        out = _product("bhqk,bhkd->bhqd", weights / total[..., None], values)
        failure = lax.min(failures, mask_failures).min(3, initial=NO_FAILURE)
        return (out, (jnp.log(total) + top) / _LN2, top / _LN2, failure), None

    (*results, failure), _ = _over_rows(ctx, body, query)
    ctx.report(failure.min(initial=NO_FAILURE))
    return as_results(ctx, results)


@converter(higher_order.flex_attention_backward)
def flex_attention_backward(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    grad: Array | None,
    logsumexp_grad: Array | None,
    score_mod: fx.Graph,
    joint: fx.Graph,
    block_mask: Values,
    scale: float,
    kernel_options: Any,
    score_buffers: Values = (),
    mask_buffers: Values = (),
) -> tuple[Any, ...]:
    wanted = [i for i, spec in enumerate(ctx.out[3]) if spec is not None]
    (keys, values), gather_heads = jax.vjp(
        lambda *pair: [_per_query_head(x, query) for x in pair], key, value
    )
    grad = jnp.zeros_like(out) if grad is None else grad
    shift = (widen(out) * widen(grad)).sum(-1)
    if logsumexp_grad is not None:
        shift -= logsumexp_grad / _LN2

    def body(block: Block) -> tuple[Any, Any]:
        queries, sums, grads = block.of(query), block.of(logsumexp)[..., None], block.of(grad)
        raw = _product("bhqd,bhkd->bhqk", queries, keys) * scale

        def modified(learned: dict[int, Array]) -> Array:
            buffers = [learned.get(i, buffer) for i, buffer in enumerate(score_buffers)]
            return cast(_everywhere(ctx, score_mod, raw, block, [raw], [], buffers)[0], raw.dtype)

        scores, pull_buffers = jax.vjp(modified, {i: score_buffers[i] for i in wanted})
        mask, _ = _everywhere(ctx, block_mask[-1], raw, block, [], [], mask_buffers)
        mask = block.once(cast(mask, np.bool_) & (sums != -np.inf))
        weights = jnp.where(mask, jnp.exp(scores - sums * _LN2), 0)
        weight_grad = _product("bhqd,bhkd->bhqk", grads, values)
        score_grad = weights * (weight_grad - block.of(shift)[..., None])
        # torch's joint graph honours custom backward functions. But mapped over every position it
        # would build a whole buffer's gradient at each, so those come from JAX.
        raw_grad, _ = _everywhere(ctx, joint, raw, block, [raw], [score_grad], score_buffers)
        raw_grad = jnp.where(mask, widen(raw_grad) * scale, 0)
        (buffer_grads,) = pull_buffers(cast(score_grad, raw.dtype))
        per_head = (
            _product("bhqk,bhqd->bhkd", raw_grad, queries),
            _product("bhqk,bhqd->bhkd", weights, grads),
        )
        return _product("bhqk,bhkd->bhqd", raw_grad, keys), (per_head, buffer_grads)

    ctx.report(jnp.int32(NO_FAILURE))  # the forward has made these functions' checks
    query_grad, (per_head, buffer_grads) = _over_rows(ctx, body, query)
    return (
        cast(query_grad, query.dtype),
        *gather_heads([cast(g, key.dtype) for g in per_head]),
        tuple(
            None if spec is None else cast(buffer_grads[i], spec.dtype)
            for i, spec in enumerate(ctx.out[3])
        ),
    )


@converter(OpName("flex_lib").zeros_and_scatter.default)
def zeros_and_scatter(ctx: Context, shape: Values, indices: Values, values: Array) -> Array:
    if not indices:
        return values.sum()
    return jnp.zeros(ctx.out.shape, values.dtype).at[tuple(indices)].add(values)
