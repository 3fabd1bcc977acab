"""torch's structured control flow as XLA's.

A body's failure code is carried out of each construct, so a bad index raises only if the branch
or iteration that holds it really ran.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch import fx

from torch2xla.converters.context import NO_FAILURE, Context
from torch2xla.converters.registry import converter, higher_order

Values = Sequence[Any]


def _code(failure: Any = NO_FAILURE) -> Array:
    return jnp.asarray(failure, np.int32)


def _is_array(value: Any) -> bool:
    return isinstance(value, (Array, np.ndarray))


def _like(values: Values, carried: Values) -> list[Any]:
    """A loop's carried values must keep their types exactly."""
    return [
        value if old is None else lax.convert_element_type(value, jnp.result_type(old))
        for value, old in zip(values, carried, strict=True)
    ]


def _inlined(ctx: Context, body: fx.Graph, operands: Values) -> tuple[Any, ...]:
    results, failure = ctx.call(body, operands)
    ctx.report(failure)
    return tuple(results)


@converter(higher_order.invoke_subgraph)
def invoke_subgraph(ctx: Context, body: fx.Graph, identifier: str, *operands: Any) -> Values:
    return _inlined(ctx, body, operands)


@converter(higher_order.switch)
def switch(ctx: Context, index: Any, branches: Sequence[fx.Graph], operands: Values) -> Values:
    if not _is_array(index):
        return _inlined(ctx, branches[min(max(int(index), 0), len(branches) - 1)], operands)

    def run(branch: fx.Graph) -> tuple[list[Any], Array]:
        results, failure = ctx.call(branch, operands)
        # Any result that is not a tensor is a constant, the same in every branch.
        pairs = zip(results, ctx.out, strict=True)
        return [r if hasattr(out, "dtype") else None for r, out in pairs], _code(failure)

    index = jnp.clip(index.reshape(()), 0, len(branches) - 1).astype(np.int32)
    results, failure = lax.switch(index, [partial(run, branch) for branch in branches])
    ctx.report(failure)
    return tuple(out if r is None else r for r, out in zip(results, ctx.out, strict=True))


@converter(higher_order.cond)
def cond(
    ctx: Context, pred: Any, if_true: fx.Graph, if_false: fx.Graph, operands: Values
) -> Values:
    return switch(ctx, pred != 0, [if_false, if_true], operands)


def _mutates(*_: Any, mutated_arg_indices: str = "") -> str | None:
    return "its body writes to its inputs" if mutated_arg_indices else None


@converter(higher_order.while_loop, rejects=_mutates)
def while_loop(
    ctx: Context, test: fx.Graph, body: fx.Graph, carried: Values, constants: Values, **_: Any
) -> Values:
    def tested(count: Array, values: Values, failure: Array) -> tuple[Any, ...]:
        (again,), test_failure = ctx.call(test, [*values, *constants], count)
        failure = jnp.minimum(failure, _code(test_failure))
        # After a failure the values mean nothing, and might never end the loop.
        return jnp.reshape(again, ()) & (failure == NO_FAILURE), count + 1, values, failure

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, count, values, _ = state
        results, failure = ctx.call(body, [*values, *constants], count)
        return tested(count, _like(results, values), _code(failure))

    start = tested(jnp.zeros((), np.int32), _like(carried, carried), _code())
    *_state, values, failure = lax.while_loop(lambda state: state[0], iterate, start)
    ctx.report(failure)
    return tuple(values)


@converter(higher_order.scan, rejects=_mutates)
def scan(
    ctx: Context, body: fx.Graph, init: Values, xs: Values, constants: Values, **_: Any
) -> Values:
    def iterate(state: tuple[Any, ...], slices: Values) -> tuple[tuple[Any, ...], Values]:
        count, carried, earlier = state
        results, failure = ctx.call(body, [*carried, *slices, *constants], count)
        failure = jnp.minimum(earlier, _code(failure))
        return (count + 1, _like(results[: len(init)], carried), failure), results[len(init) :]

    start = jnp.zeros((), np.int32), _like(init, init), _code()
    (_count, carried, failure), stacked = lax.scan(iterate, start, list(xs))
    ctx.report(failure)
    return (*carried, *stacked)


@converter(higher_order.map_impl, rejects=_mutates)
def map_over(ctx: Context, body: fx.Graph, xs: Values, constants: Values, **_: Any) -> Values:
    return scan(ctx, body, [], xs, constants)


@converter(higher_order.associative_scan)
def associative_scan(ctx: Context, body: fx.Graph, xs: Values, constants: Values) -> Values:
    def combine_one(left: Values, right: Values) -> tuple[Values, Array]:
        results, failure = ctx.call(body, [*left, *right, *constants])
        return _like(results, left), _code(failure)

    def combine(left: Values, right: Values) -> Values:
        results, failures = jax.vmap(combine_one)(left, right)
        ctx.report(failures.min(initial=NO_FAILURE))
        return results

    return tuple(lax.associative_scan(combine, list(xs)))
