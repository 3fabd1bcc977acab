"""The one pipeline from a segment's graph and its sizes to a Program."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import sympy
import torch
from jax import Array
from torch import Tensor, fx

from torch2xla.cache.key import Key, captured_key, lines_of
from torch2xla.converters import Target
from torch2xla.errors import CompileError
from torch2xla.graph.facts import Role, facts
from torch2xla.graph.ops import inputs_with, is_getitem, is_write, outputs, placeholders
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of
from torch2xla.graph.symbols import Sizes
from torch2xla.lowering.pipeline import prepare
from torch2xla.lowering.repeat import repeated
from torch2xla.lowering.walker import Walker
from torch2xla.options import Contract, Options
from torch2xla.passes.specialize import isolate
from torch2xla.runtime.crossing.remote import RemoteCrossing, lay_out
from torch2xla.runtime.crossing.shared import SharedCrossing
from torch2xla.runtime.devices.discovery import CPU
from torch2xla.runtime.devices.placement import Placement
from torch2xla.runtime.executable import Job, compile_function
from torch2xla.runtime.program import Program
from torch2xla.runtime.signature import Signature


class Numbers:
    """A graph's run-time numbers travel as one row of integers and one of floats."""

    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self._kinds = [s.kind if isinstance(s, ScalarSpec) else None for s in map(spec_of, inputs)]
        self._tensors = [i for i, kind in enumerate(self._kinds) if kind is None]
        rows = {
            torch.int64: [i for i, kind in enumerate(self._kinds) if kind in (int, bool)],
            torch.float64: [i for i, kind in enumerate(self._kinds) if kind is float],
        }
        self._rows = {dtype: positions for dtype, positions in rows.items() if positions}

    def specs(self, specs: Sequence[Any]) -> tuple[TensorSpec, ...]:
        rows = (
            TensorSpec((1, len(at)), (len(at), 1), dtype, CPU) for dtype, at in self._rows.items()
        )
        return (*(specs[i] for i in self._tensors), *rows)

    def pack(self, values: Sequence[Any]) -> Sequence[Tensor]:
        if not self._rows:
            return values
        rows = (
            torch.tensor([[values[i] for i in positions]], dtype=dtype, device=CPU)
            for dtype, positions in self._rows.items()
        )
        return [*(values[i] for i in self._tensors), *rows]

    def unpack(self, arrays: Sequence[Array]) -> list[Array]:
        values = dict(zip(self._tensors, arrays, strict=False))
        for row, positions in zip(arrays[len(self._tensors) :], self._rows.values(), strict=True):
            for column, i in enumerate(positions):
                values[i] = row[0, column] != 0 if self._kinds[i] is bool else row[0, column]
        return [values[i] for i in range(len(values))]


@dataclass(frozen=True, eq=False)
class Builder:
    """Its graph takes the values of `symbols`, then its state, then other tensors and numbers."""

    graph: fx.Graph
    symbols: Sequence[sympy.Symbol]
    options: Options
    contract: Contract
    placement: Placement | None

    @cached_property
    def numbers(self) -> Numbers:
        return Numbers(placeholders(self.graph)[len(self.symbols) :])

    @cached_property
    def _key(self) -> Key | None:
        return captured_key(self.graph)

    def signature(self, sizes: Sequence[int]) -> Signature:
        at = Sizes(dict(zip(self.symbols, sizes, strict=True)))
        inputs = [at.of(spec_of(node)) for node in placeholders(self.graph)[len(sizes) :]]
        results = tuple(at.of(spec_of(node)) for node in outputs(self.graph))
        return Signature(
            self.numbers.specs(inputs), results, len(inputs_with(self.graph, Role.STATE))
        )

    def build(
        self,
        sizes: Sequence[int],
        target: Target,
        tensors: Sequence[Tensor],
        public: Container[int],
    ) -> Program:
        """`tensors` are a call's, packed. The user gets the results at `public`."""
        signature = self.signature(sizes)
        shardings = lay_out(self.placement, signature, tensors) if self.placement else None
        job = Job(signature, target, self.options, self.contract, shardings)
        key = self._key and self._key.joined(sizes)
        executable = compile_function(self._function(sizes, target), job, key, lines_of(self.graph))
        if shardings is None:
            copied = public if self.contract.resizable_results else ()
            return Program(executable, SharedCrossing(executable, signature, copied))
        kept = {i for i in range(len(signature.results)) if i not in public}
        is_read = self.options.verify  # which reads everything in PyTorch
        return Program(executable, RemoteCrossing(signature, shardings, None if is_read else kept))

    def _function(self, sizes: Sequence[int], target: Target) -> Any:
        def function(walker: Walker, arrays: list[Array]) -> list[Array]:
            graph = prepare(self.graph, dict(zip(self.symbols, sizes, strict=True)), target)
            args = [*sizes, *self.numbers.unpack(arrays)]
            return (
                repeated(walker, graph, args) if self.contract.repeats else walker.run(graph, args)
            )

        return function

    def blame(self, sizes: Sequence[int], target: Target) -> str | None:
        """After XLA has refused the graph: the first op that it also refuses alone.

        If it refuses even an empty program, the options are at fault, and that error is raised.
        """
        job = Job(Signature((), ()), target, replace(self.options, cache_dir=False))
        if self.options.xla_options:
            compile_function(lambda walker, arrays: [], job, None)
        graph = prepare(self.graph, dict(zip(self.symbols, sizes, strict=True)), target)
        calls = (n for n in graph.nodes if n.op == "call_function")
        distinct = {
            (node.target, str(spec_of(node))): node
            for node in calls
            if not is_getitem(node) and not is_write(node)
        }
        for node in distinct.values():
            alone = Builder(isolate(node, with_results=True), (), job.options, Contract(), None)
            try:
                single = replace(job, signature=alone.signature(()))
                compile_function(alone._function((), target), single, None)
            except CompileError:
                return facts(node).origin.op
        return None
