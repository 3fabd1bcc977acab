"""Runs a graph again and again inside one XLA program, as generation's decode step does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import fx

from torch2xla.converters.context import NO_FAILURE
from torch2xla.converters.dtypes import JAX_DTYPES
from torch2xla.lowering.walker import Walker
from torch2xla.runtime.executable import Function, Signature


def repeated(graph: fx.Graph, sizes: Sequence[int], signature: Signature) -> Function:
    """The graph, rerun on what it wrote for as long as its one boolean scalar result is true."""
    writes, specs = signature.writes, signature.results
    (flag,) = [i for i, spec in enumerate(specs) if spec.dtype == torch.bool and not spec.shape]

    def function(walker: Walker, args: list[Array]) -> list[Array]:
        def goes_on(carry: Any) -> Array:
            count, failure, _, results = carry
            return (count == 0) | (results[flag] & (failure == NO_FAILURE))

        def body(carry: Any) -> Any:
            count, _, state, _ = carry
            values, failure = walker.call(graph, [*sizes, *state, *args[writes:]], fold=count)
            return count + 1, failure, values[:writes], values[writes:]

        blank = [jnp.zeros(spec.shape, JAX_DTYPES[spec.dtype]) for spec in specs]
        start = (jnp.int32(0), jnp.int32(NO_FAILURE), args[:writes], blank)
        _, failure, state, results = lax.while_loop(goes_on, body, start)
        walker.report(failure)
        return [*state, *results]

    return function
