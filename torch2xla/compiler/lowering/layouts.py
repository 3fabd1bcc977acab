"""Keeps activations channels last from one convolution to the next.

Converters see torch's order of dimensions, so a convolution that works channels last transposes its
input and its result. XLA's CPU compiler would run both transposes. This pass carries the result as
it is through the primitives that follow, and transposes it only for one that has no rule here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from torch import fx

from torch2xla._compat import _jax
from torch2xla.compiler.lowering.walker import Walker
from torch2xla.converters.spatial.channels import (
    channels_first,
    channels_last,
    first_order,
    last_order,
)
from torch2xla.kernels.convolution import KERNELS as CONVOLUTIONS

MIN_COLUMN_SUM = 2**15

_POINTWISE_NAMES = """
    abs add add_any and atan atan2 ceil clamp convert_element_type copy cos div eq erf erfc exp exp2
    expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow
    reduce_precision rem round rounded rsqrt select_n sign sin sqrt square stop_gradient sub tanh
    xor
"""
_POINTWISE = frozenset(_POINTWISE_NAMES.split())
_REDUCTIONS = (
    "argmax",
    "argmin",
    "reduce_and",
    "reduce_max",
    "reduce_min",
    "reduce_or",
    "reduce_sum",
)
# The parameters that have an entry for each dimension, and those that name dimensions.
_BY_DIMENSION = {
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "reduce_window_sum": (
        *("window_dimensions", "window_strides", "padding"),
        *("base_dilation", "window_dilation"),
    ),
}
_NAMING = {"concatenate": "dimension", "rev": "dimensions", "split": "axis"}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


@dataclass(frozen=True, eq=False)
class _Last:
    """Stands for `channels_first(array)`."""

    array: Array

    @cached_property
    def plain(self) -> Array:
        return channels_first(self.array)


def laid_out(walker: Walker, graph: fx.Graph, args: Sequence[Any]) -> list[Any]:
    """As `walker.run`. JAX must not differentiate it, since it drops custom derivatives."""
    if not any(n.target in CONVOLUTIONS for n in graph.nodes):
        return walker.run(graph, args, is_last=True)
    closed = jax.make_jaxpr(lambda: walker.call(graph, args, is_last=True))()
    *results, failure = map(_plain, _jax.interpret(closed, _apply))
    walker.report(failure)
    return results


def _apply(equation: Any, bind: Callable[..., Any], args: list[Any]) -> Any:
    name, params = equation.primitive.name, equation.params
    if name == "transpose":
        return _transposed(args[0], params["permutation"])
    held = next((x for x in args if isinstance(x, _Last)), None)
    if held is None:
        return bind(args, params)
    rank = held.array.ndim
    if name in _CALLS:
        return _jax.interpret(params[_CALLS[name]], _apply, *args)
    if name == "optimization_barrier":
        results = bind([x.array if isinstance(x, _Last) else x for x in args], params)
        return [_Last(y) if isinstance(x, _Last) else y for x, y in zip(args, results, strict=True)]
    if name in _REDUCTIONS:
        kept = [dim for dim in last_order(rank) if dim not in params["axes"]]
        axes = tuple(sorted(_moved(params["axes"], rank)))
        if name == "reduce_sum" and _is_long_column_sum(held.array, axes):
            result = _column_sums(held.array, axes)
        else:
            result = bind([held.array], {**params, "axes": axes})
        return _transposed(result, np.argsort(kept).tolist())
    if name == "reshape" and _keeps_channels(equation):
        shape = params["new_sizes"]
        return _Last(held.array.reshape([shape[dim] for dim in last_order(len(shape))]))
    if name in _POINTWISE:
        changes = {}
    elif name in _BY_DIMENSION:
        changes = {
            key: params[key] and tuple(params[key][dim] for dim in last_order(rank))
            for key in _BY_DIMENSION[name]
        }
    elif name in _NAMING:
        changes = {_NAMING[name]: _moved(params[_NAMING[name]], rank)}
    else:
        return bind(list(map(_plain, args)), params)
    result = bind(list(map(_last, args)), {**params, **changes})
    return list(map(_Last, result)) if equation.primitive.multiple_results else _Last(result)


def _is_long_column_sum(x: Array, axes: tuple[int, ...]) -> bool:
    before_channels = bool(axes) and axes == tuple(range(axes[0], x.ndim - 1))
    return before_channels and x.dtype == np.float32 and x.size >= MIN_COLUMN_SUM


def _column_sums(x: Array, axes: tuple[int, ...]) -> Array:
    """As a product with ones, since XLA's own sum would take the channels one at a time."""
    outer, channels = x.shape[: axes[0]], x.shape[-1]
    columns = x.reshape(math.prod(outer), -1, channels)
    ones = lax.full(columns.shape[:2], 1, x.dtype)
    return lax.dot_general(ones, columns, (((1,), (1,)), ((0,), (0,)))).reshape(*outer, channels)


def _transposed(x: Any, order: Sequence[int]) -> Any:
    if isinstance(x, _Last):
        x, order = x.array, _moved(order, len(order))
    if len(order) > 2 and tuple(order) == first_order(len(order)):
        return _Last(x)
    return lax.transpose(x, order)


def _moved(dims: Any, rank: int) -> Any:
    """Where one of torch's dimensions, or each of several, lies once channels are last."""
    places = first_order(rank)
    return tuple(places[dim] for dim in dims) if isinstance(dims, Sequence) else places[dims]


def _keeps_channels(reshape: Any) -> bool:
    before, after = reshape.invars[0].aval.shape, reshape.params["new_sizes"]
    return len(after) > 2 and before[:2] == after[:2] and reshape.params["dimensions"] is None


def _plain(x: Any) -> Any:
    return x.plain if isinstance(x, _Last) else x


def _last(x: Any) -> Any:
    """XLA folds this transpose into a broadcast, which is what most such operands are."""
    if isinstance(x, _Last):
        return x.array
    return channels_last(x) if np.ndim(x) else x
