"""A torch function that calls a model, as a JAX function of the model's weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch2xla.compiler.lowering.pipeline import prepare
from torch2xla.converters import Target
from torch2xla.errors import UnsupportedError, explain, user_line
from torch2xla.graph.ops import draws_numbers, outputs, where
from torch2xla.graph.spec import TensorSpec, dense_strides, spec_of
from torch2xla.interop.evaluation import walk
from torch2xla.interop.snapshot import Snapshot
from torch2xla.interop.trace import Call, trace
from torch2xla.interop.trees import split


class Stage:
    """It is traced for examples that need only a shape and a dtype."""

    def __init__(self, snapshot: Snapshot, target: Target, function: Any, *examples: Any) -> None:
        tensors, structure = split((examples, {}))
        specs = [*snapshot.specs.values(), *tensors]
        dense = (
            TensorSpec(tuple(s.shape), dense_strides(s.shape), s.dtype, snapshot.device)
            for s in specs
        )
        traced = trace(snapshot, Call(tuple(dense), structure, snapshot.modes, function))
        remedy = "Call model.eval() first."
        for node in filter(draws_numbers, traced.graph.nodes):
            cause = "The model draws random numbers of its own, as dropout does."
            raise UnsupportedError(explain(cause, where(node), remedy))
        for name in traced.updated_buffers:
            cause = f"The model updates {name}, and an exported one never will."
            raise UnsupportedError(explain(cause, user_line(), remedy))
        self._result, self._target = traced.result, target
        self._graph = prepare(traced.graph, {}, target)
        self.examples = traced.result.fill(
            torch.empty(spec.shape, dtype=spec.dtype, device="meta")
            for spec in map(spec_of, outputs(traced.graph))
        )

    def __call__(self, weights: Sequence[Array], *args: Any) -> tuple[Any, Array]:
        """Its result, and whether every check passed."""
        values, ok = walk(self._graph, self._target, [*weights, *split(args)[0]], None)
        return self._result.fill(values), jnp.bool_(True) if ok is None else ok
