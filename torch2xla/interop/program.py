"""One trace of a model, as a pure JAX function of flat arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from torch import fx

from torch2xla.compiler.lowering.pipeline import prepare
from torch2xla.converters import TABLE, Target
from torch2xla.graph.ops import draws_numbers, op_name
from torch2xla.interop.evaluation import Outcome, spoiled_unless, walk, with_torch_gradients
from torch2xla.interop.snapshot import Snapshot
from torch2xla.interop.trace import Call, Trace, trace


class PureFunction:
    def __init__(
        self, snapshot: Snapshot, call: Call, traced: Trace, graph: fx.Graph, target: Target
    ) -> None:
        self.snapshot, self.call, self.trace, self.target = snapshot, call, traced, target
        self.result_count = traced.result.leaves.count(None)
        self._evaluate = partial(walk, graph, target)
        if traced.steers_gradients:
            self._evaluate = with_torch_gradients(jax.jit(self._evaluate), self._joint, traced)  # type: ignore[assignment]
        self.jitted = jax.jit(self.run)
        # A user's converter may ask for a key, whatever its op is tagged.
        self.is_random = any(
            draws_numbers(n) or op_name(n.target) in TABLE.custom for n in graph.nodes
        )

    @classmethod
    def build(cls, snapshot: Snapshot, call: Call, target: Target) -> PureFunction:
        traced = trace(snapshot, call)
        return cls(snapshot, call, traced, prepare(traced.graph, {}, target), target)

    def run(self, inputs: Sequence[Array], key: Array | None) -> list[Array]:
        """The result's arrays, then the new values of the buffers that the call updates."""
        values, ok = self._evaluate(inputs, key)
        results = values[: self.result_count]
        names, before = self.snapshot.buffers, inputs[len(self.snapshot.parameters) :]
        updates = [
            (lax.stop_gradient(new), old)
            for name, new, old in zip(names, values[self.result_count :], before, strict=False)
            if name in self.trace.updated_buffers
        ]
        if ok is None:
            return [*results, *(new for new, _ in updates)]
        return [
            *(spoiled_unless(ok, result) for result in results),
            *(jnp.where(ok, new, old) if new.shape == old.shape else new for new, old in updates),
        ]

    def _joint(self, inputs: Sequence[Array], key: Array | None) -> Outcome:
        return walk(self._joint_graph, self.target, inputs, key)

    @cached_property
    def _joint_graph(self) -> fx.Graph:
        return prepare(trace(self.snapshot, self.call, self.trace).graph, {}, self.target)
