"""Runs a graph again and again inside one XLA program, as generation's decode step does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import fx

from torch2xla.compiler.lowering.walker import Walker
from torch2xla.converters.context import NO_FAILURE
from torch2xla.converters.dtypes import JAX_DTYPES
from torch2xla.graph.facts import Role
from torch2xla.graph.ops import inputs_with, outputs
from torch2xla.graph.spec import spec_of


def repeated(walker: Walker, graph: fx.Graph, args: Sequence[Any]) -> list[Array]:
    """As `walker.run`, rerun on what it wrote while its one boolean scalar result holds."""
    specs, written = list(map(spec_of, outputs(graph))), inputs_with(graph, Role.STATE)
    (flag,) = [i for i, spec in enumerate(specs) if spec.dtype == torch.bool and not spec.shape]

    def goes_on(carry: Any) -> Array:
        count, failure, _, results = carry
        return (count == 0) | (results[flag] & (failure == NO_FAILURE))

    def body(carry: Any) -> Any:
        count, _, state, _ = carry
        current = dict(enumerate(args)) | dict(zip(written, state, strict=True))
        values, failure = walker.call(graph, list(current.values()), fold=count)
        return count + 1, failure, values[: len(written)], values[len(written) :]

    blank = [jnp.zeros(spec.shape, JAX_DTYPES[spec.dtype]) for spec in specs]
    start = (jnp.int32(0), jnp.int32(NO_FAILURE), [args[i] for i in written], blank)
    _, failure, state, results = lax.while_loop(goes_on, body, start)
    walker.report(failure)
    return [*state, *results]
