"""A captured graph as a callable: XLA segments, with PyTorch steps between them where needed."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx

from torch2xla import counters
from torch2xla._compat import _torch
from torch2xla.converters import TABLE
from torch2xla.errors import FallbackWarning, explain
from torch2xla.graph.capture import as_module
from torch2xla.graph.facts import Role
from torch2xla.graph.ops import inputs_with, op_name, shares_a_seed
from torch2xla.graph.spec import spec_of, tensor_specs
from torch2xla.lowering.support import Support
from torch2xla.options import Contract, Options
from torch2xla.passes.partition import Partition, Segment, partition
from torch2xla.runtime import boundary, fallback
from torch2xla.runtime.devices import forks, jax_settings
from torch2xla.runtime.devices.discovery import home_device
from torch2xla.runtime.devices.placement import placement_for, target_for
from torch2xla.runtime.overlap import refuse_overlaps
from torch2xla.runtime.segment import SegmentRunner
from torch2xla.waiting import waiting


@dataclass(frozen=True)
class Plan:
    run: Callable[..., Any]
    partition: Partition
    runners: list[SegmentRunner]
    fallback_ops: list[str]
    # The converter table's generation when this was planned.
    generation: int


class CompiledGraph:
    def __init__(
        self,
        graph: fx.Graph,
        options: Options,
        contract: Contract | None = None,
        failed: Mapping[str, str] | None = None,
    ) -> None:
        """`failed` has the ops that could not be compiled after all, each with the reason."""
        self.graph, self.options, self.contract = graph, options, contract or Contract()
        self.plan: Plan | None = None
        self._failed = failed or {}
        self._written = frozenset(inputs_with(graph, Role.STATE))
        self._planning = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Any:
        args = tuple(inputs)
        inputs.clear()
        # Dynamo has already traced any function mode into the graph.
        with _torch.no_torch_function():
            if self._written:
                refuse_overlaps(args, self._written)
            if forks.is_forked_child:
                return self._run_in_forked_child(args)
            if _torch.observing_mode_active() and not self._shares_a_seed:
                return fallback.run_in_torch(self.in_torch, args)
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

    def _run_in_forked_child(self, args: Sequence[Any]) -> Any:
        # PyTorch's own thread pool does not survive a fork either. DataLoader turns it off.
        if self.options.strict or torch.get_num_threads() > 1:
            forks.refuse_in_forked_child("run a compiled model")
        cause = "This process was forked after XLA started, so this model runs in PyTorch."
        warnings.warn(explain(cause, None, forks.FORK_REMEDY), FallbackWarning, 2)
        return fallback.run_in_torch(self.in_torch, args)

    @cached_property
    def in_torch(self) -> Callable[..., Any]:
        """The graph, op by op in PyTorch."""
        return as_module(self.graph).forward

    @cached_property
    def _shares_a_seed(self) -> bool:
        return any(map(shares_a_seed, self.graph.nodes))

    def _make_plan(self, args: Sequence[Any]) -> Plan:
        with waiting(f"planning {len(self.graph.nodes):,} ops"), self._planning:
            if self.plan is not None and self.plan.generation == TABLE.generation:
                return self.plan
            generation, runners = TABLE.generation, []
            options, contract, failed = self.options, self.contract, self._failed
            home = home_device(tensor_specs([spec_of(node) for node in self.graph.nodes]))
            placement = placement_for(options, home)
            graph = self.graph if placement is None else boundary.with_saved_views_made(self.graph)
            support = Support(graph, args, target_for(home, placement), failed)

            def without(graph: fx.Graph, ops: Mapping[str, str]) -> Callable[..., Any]:
                part = CompiledGraph(graph, options, replace(contract, repeats=False), ops)
                return lambda *args: part(list(args))

            def make_runner(segment: Segment) -> SegmentRunner:
                runners.append(
                    SegmentRunner(segment, options, contract, placement, support, without)
                )
                return runners[-1]

            split = partition(graph, support, make_runner)
            boundary.note_public_results(split.graph)
            if placement is not None:
                boundary.fetch_only_for_torch(split.graph)
            fallback.report_ops(split.fallbacks, options.strict)
            ops = [op_name(node.target) for node, _ in split.fallbacks]
            self.plan = Plan(as_module(split.graph).forward, split, runners, ops, generation)
            return self.plan
