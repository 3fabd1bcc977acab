"""A captured graph as a callable: XLA segments, with PyTorch steps between them where needed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import fx

from torch2xla._compat import _torch
from torch2xla._support import counters
from torch2xla._support.waiting import waiting
from torch2xla.compiler.building import Builder
from torch2xla.compiler.cache.outlines import Outline, derived
from torch2xla.compiler.lowering.support import Support
from torch2xla.compiler.passes.partition import partition, run_segment
from torch2xla.compiler.targets import jax_settings
from torch2xla.compiler.targets.discovery import home_device
from torch2xla.compiler.targets.placement import placement_for, target_for
from torch2xla.converters import TABLE
from torch2xla.graph.capture import as_module
from torch2xla.graph.facts import Origin
from torch2xla.graph.symbols import bind
from torch2xla.options import Contract, Options
from torch2xla.runtime import boundary, fallback
from torch2xla.runtime.overlap import refuse_overlaps
from torch2xla.runtime.segment import SegmentRunner

# Takes a captured graph's inputs as one list, which it may empty.
Run = Callable[[list[Any]], Any]
Build = Callable[[Outline], Run]


@dataclass(frozen=True)
class Plan:
    run: Callable[..., Any]
    fallbacks: list[tuple[Origin, str]]
    runners: list[SegmentRunner]
    fallback_ops: list[str]
    # The converter table's generation when this was planned.
    generation: int


class CompiledGraph:
    def __init__(
        self,
        graph: fx.Graph | Outline,
        options: Options,
        contract: Contract | None = None,
        failed: Mapping[str, str] | None = None,
    ) -> None:
        """`failed` has the ops that could not be compiled after all, each with the reason."""
        self.outline = graph if isinstance(graph, Outline) else Outline(graph)
        self.options, self.contract = options, contract or Contract()
        self.plan: Plan | None = None
        self._failed = failed or {}
        self._written = self.outline.written
        self._planning = threading.Lock()

    @property
    def graph(self) -> fx.Graph:
        return self.outline.graph

    def __call__(self, inputs: list[Any]) -> Any:
        args = tuple(inputs)
        inputs.clear()
        # Dynamo has already traced any function mode into the graph.
        with _torch.no_torch_function():
            if self._written:
                refuse_overlaps(args, self._written)
            if reason := fallback.for_graph(self.outline, self.options.strict):
                return fallback.run_in_torch(self.in_torch, args, reason)
            plan = self.plan
            if plan is None or plan.generation != TABLE.generation:
                plan = self._make_plan(args)
            if plan.fallback_ops:
                counters.count_fallbacks(plan.fallback_ops)
            if _torch.dispatch_mode_count() or jax_settings.are_unusual():
                # AOTAutograd's first-call mode refuses our own ops on a tensor subclass.
                with _torch.no_dispatch_modes(), jax_settings.usual():
                    return plan.run(*args)
            return plan.run(*args)

    @cached_property
    def in_torch(self) -> Callable[..., Any]:
        """The graph, op by op in PyTorch."""
        return as_module(self.graph).forward

    def _make_plan(self, args: Sequence[Any]) -> Plan:
        with waiting(f"planning {self.outline.size:,} ops"), self._planning:
            if self.plan is not None and self.plan.generation == TABLE.generation:
                return self.plan
            generation, options, contract = TABLE.generation, self.options, self.contract
            home = home_device(self.outline.kinds)
            placement = placement_for(options, home)
            target, is_remote = target_for(home, placement), placement is not None
            support = Support(bind(self.outline.inputs, args), target, self._failed)
            split = partial(_split, self.outline, support, is_remote)
            setting = "partition", support.setting, is_remote
            outlines, (outer, segments, fallbacks) = derived(self.outline, setting, split, options)

            def without(graph: fx.Graph, ops: Mapping[str, str]) -> Callable[..., Any]:
                part = CompiledGraph(graph, options, replace(contract, repeats=False), ops)
                return lambda *args: part(list(args))

            runners = []
            calls = outer.find_nodes(op="call_function", target=run_segment)
            for call, outline, (symbols, is_whole) in zip(calls, outlines, segments, strict=True):
                own = replace(contract, repeats=contract.repeats and is_whole)
                builder = Builder(outline, symbols, options, own, placement)
                call.target = runner = SegmentRunner(builder, support, without)
                runners.append(runner)
            boundary.note_public_results(outer)
            if is_remote:
                boundary.fetch_only_for_torch(outer)
            fallback.report_ops(fallbacks, options.strict)
            ops = [origin.op for origin, _ in fallbacks]
            self.plan = Plan(as_module(outer).forward, fallbacks, runners, ops, generation)
            return self.plan


def _split(outline: Outline, support: Support, is_remote: bool) -> tuple[list[fx.Graph], Any]:
    graph = boundary.with_saved_views_made(outline.graph) if is_remote else outline.graph
    split = partition(graph, support)
    segments = [(segment.symbols, segment.is_whole) for segment in split.segments]
    return [segment.graph for segment in split.segments], (split.graph, segments, split.fallbacks)
