"""The inverse deviation that a batch norm in eval mode takes from its running variance."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax
from torch import fx

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast
from torch2xla.graph.ops import arguments
from torch2xla.graph.spec import spec_of

# The operands of one kernel.
MAX_JOINED = 64


def inverse_deviation(ctx: Context, variance: Array, eps: float) -> Array:
    """A GPU would launch a kernel for each layer's root. XLA merges these identical joint ones."""
    sources = _variances_like(ctx.node) if ctx.target.is_one_gpu else []
    if not sources or (own := arguments(ctx.node)["running_var"]) not in sources:
        return lax.rsqrt(variance + eps)
    first = sources.index(own) // MAX_JOINED * MAX_JOINED
    parts = [ctx.value(source) for source in sources[first : first + MAX_JOINED]]
    roots = lax.rsqrt(cast(jnp.concatenate(parts), variance.dtype) + eps)
    start = sum(map(len, parts[: sources.index(own) - first]))
    return roots[start : start + variance.size].reshape(variance.shape)


def _variances_like(node: fx.Node) -> list[fx.Node]:
    """The graph's inputs that this op takes as a running variance, in the same dtype."""
    calls = node.graph.find_nodes(op="call_function", target=node.target)
    dtype = spec_of(arguments(node)["running_var"]).dtype
    sources = dict.fromkeys(arguments(call)["running_var"] for call in calls)
    return [x for x in sources if x and x.op == "placeholder" and spec_of(x).dtype == dtype]
