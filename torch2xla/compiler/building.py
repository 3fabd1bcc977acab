"""The one pipeline from a segment's graph and its sizes to an Executable."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import sympy
import torch
from jax import Array
from torch import Tensor, fx

from torch2xla._support.waiting import waiting
from torch2xla.compiler import background, tuning
from torch2xla.compiler.cache import library
from torch2xla.compiler.cache.folder import DiskCache
from torch2xla.compiler.cache.key import Key, lines_of
from torch2xla.compiler.cache.outlines import Outline
from torch2xla.compiler.executable import (
    Executable,
    Job,
    compile_function,
    compiling,
    load_function,
)
from torch2xla.compiler.lowering.layouts import laid_out
from torch2xla.compiler.lowering.pipeline import prepare
from torch2xla.compiler.lowering.repeat import repeated
from torch2xla.compiler.lowering.walker import Walker
from torch2xla.compiler.passes.specialize import isolate
from torch2xla.compiler.signature import Shardings, Signature
from torch2xla.compiler.targets.discovery import CPU
from torch2xla.compiler.targets.placement import Placement
from torch2xla.converters import Target
from torch2xla.errors import CompileError, user_line
from torch2xla.graph.facts import facts
from torch2xla.graph.ops import is_getitem, is_write, shares_a_seed
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of
from torch2xla.graph.symbols import Sizes
from torch2xla.kernels.choice import may_use_kernels, with_kernels
from torch2xla.options import Contract, Options


class Numbers:
    """A graph's run-time numbers travel as one row of integers and one of floats."""

    def __init__(self, inputs: Sequence[Any], floats: torch.dtype = torch.float64) -> None:
        self._kinds = [s.kind if isinstance(s, ScalarSpec) else None for s in inputs]
        self._tensors = [i for i, kind in enumerate(self._kinds) if kind is None]
        rows = {
            torch.int64: [i for i, kind in enumerate(self._kinds) if kind in (int, bool)],
            floats: [i for i, kind in enumerate(self._kinds) if kind is float],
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


@dataclass(eq=False)
class Builder:
    """Its graph takes the values of `symbols`, then its state, then other tensors and numbers."""

    outline: Outline
    symbols: Sequence[sympy.Symbol]
    options: Options
    contract: Contract
    placement: Placement | None
    _last_winner: tuning.Form = field(default_factory=dict, init=False)

    @property
    def graph(self) -> fx.Graph:
        return self.outline.graph

    @cached_property
    def numbers(self) -> Numbers:
        inputs = self.outline.inputs[len(self.symbols) :]
        if self.placement is None or self.placement.platform != "tpu":
            return Numbers(inputs)
        # A TPU emulates float64.
        dtypes = {spec.dtype for spec in self.outline.kinds}
        is_wide = not dtypes.isdisjoint((torch.float64, torch.complex128))
        return Numbers(inputs, torch.float64 if is_wide else torch.float32)

    def signature(self, sizes: Sequence[int]) -> Signature:
        at = Sizes(dict(zip(self.symbols, sizes, strict=True)))
        inputs, results = at.of(self.outline.inputs[len(sizes) :]), at.of(self.outline.results)
        return Signature(self.numbers.specs(inputs), results, len(self.outline.written))

    def build(
        self, sizes: Sequence[int], job: Job, inputs: Any, as_program: tuning.AsProgram
    ) -> Executable | Future[Executable]:
        """The last two serve mode="max-autotune", which times several forms on those inputs."""
        target = job.target
        with waiting(self.activity(sizes)):
            key = self.outline.key and self.outline.key.joined(sizes)
            if self.options.autotunes and job.shardings is None and target.platform == "cpu":
                return self._tuned(sizes, self._with_kernels(job), key, inputs, as_program)
            function = self._function(sizes, target)
            if not (self.options.background and self._awaits_library(job)):
                job = self._with_kernels(job)
                if (executable := load_function(function, job, key)) is not None:
                    return executable
            lines = lines_of(self.graph)
            if not self._compiles_in_background:
                return compile_function(function, self._with_kernels(job), key, lines)
            # Decomposing traces with FX, which patches nn.Module for all threads.
            with compiling():
                function = self._function(sizes, target, self._prepared(sizes, target))
        return background.submit(
            lambda: compile_function(function, self._with_kernels(job), key, lines)
        )

    def wants_kernels(self, target: Target) -> bool:
        is_allowed = self.options.kernels and target.is_one_cpu and not library.is_given_up()
        return is_allowed and may_use_kernels(self.outline.ops)

    def _awaits_library(self, job: Job) -> bool:
        return self.wants_kernels(job.target) and library.is_building(self.options)

    def _with_kernels(self, job: Job) -> Job:
        if job.target.kernels or not self.wants_kernels(job.target):
            return job
        return replace(job, target=replace(job.target, kernels=library.features(self.options)))

    def _tuned(
        self,
        sizes: Sequence[int],
        job: Job,
        key: Key | None,
        inputs: Any,
        as_program: tuning.AsProgram,
    ) -> Executable:
        made: dict[str, Executable] = {}

        def make(form: tuning.Form) -> Executable:
            if repr(form) not in made:
                own = tuning.in_form(job, form)
                function, lines = self._function(sizes, own.target), lines_of(self.graph)
                loaded = load_function(function, own, key)
                made[repr(form)] = loaded or compile_function(function, own, key, lines)
            return made[repr(form)]

        disk = DiskCache.open(self.options)
        key_of_form = key and key.joined(
            "form", job.signature, job.contract, job.options.xla_options
        )
        form = disk.load(key_of_form) if disk and key_of_form else None
        if form is None and len(inputs) == len(job.signature.inputs):
            changes, writes = tuning.candidates(self.graph, job), job.signature.writes
            form = tuning.quickest(changes, lambda form: as_program(make(form)), inputs, writes)
            if disk and key_of_form:
                disk.store(key_of_form, form)
        # `warm_up` has no inputs to time, and so takes the form that last won.
        if form is not None:
            self._last_winner = form
        return make(self._last_winner)

    def activity(self, sizes: Sequence[int]) -> str:
        """What to tell a user who waits for this program."""
        line = user_line(self.outline.stack_trace)
        source = f" of {os.path.basename(line.partition(':')[0])}" if line else ""
        at = f" at {list(sizes)}" if sizes else ""
        return f"compiling {self.outline.size:,} ops{source}{at}"

    @cached_property
    def _compiles_in_background(self) -> bool:
        # PyTorch would draw another dropout mask than the other half, on XLA, does.
        return self.options.background and not any(map(shares_a_seed, self.graph.nodes))

    def _prepared(self, sizes: Sequence[int], target: Target) -> fx.Graph:
        return prepare(self.graph, dict(zip(self.symbols, sizes, strict=True)), target)

    def _function(
        self, sizes: Sequence[int], target: Target, prepared: fx.Graph | None = None
    ) -> Any:
        def function(walker: Walker, arrays: list[Array]) -> list[Array]:
            graph = prepared or self._prepared(sizes, target)
            if walker.target.kernels:
                graph = with_kernels(graph, walker.target.kernels)
            args = [*sizes, *self.numbers.unpack(arrays)]
            return (
                repeated(walker, graph, args)
                if self.contract.repeats
                else laid_out(walker, graph, args)
            )

        return function

    def blame(self, sizes: Sequence[int], target: Target) -> str | None:
        """After XLA has refused the graph: the first op that it also refuses alone.

        If it refuses even an empty program, the options are at fault, and that error is raised.
        """
        options, placement = replace(self.options, cache_dir=False), self.placement

        def job(signature: Signature) -> Job:
            if placement is None:
                return Job(signature, target, options)
            whole = Shardings(placement, (placement.sharding(),) * len(signature.inputs))
            return Job(signature, target, options, shardings=whole)

        if self.options.xla_options:
            compile_function(lambda walker, arrays: [], job(Signature((), ())), None)
        calls = (n for n in self._prepared(sizes, target).nodes if n.op == "call_function")
        distinct = {
            (node.target, str(spec_of(node))): node
            for node in calls
            if not is_getitem(node) and not is_write(node)
        }
        for node in distinct.values():
            alone = Builder(
                Outline(isolate(node, with_results=True)), (), options, Contract(), placement
            )
            try:
                compile_function(alone._function((), target), job(alone.signature(())), None)
            except CompileError:
                return facts(node).origin.op
        return None
