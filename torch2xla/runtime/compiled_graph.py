"""A captured graph as a callable: XLA segments, with PyTorch steps between them where needed."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import fx

from torch2xla import counters
from torch2xla._compat import _torch
from torch2xla.converters import TABLE, Target
from torch2xla.errors import FallbackWarning, explain
from torch2xla.graph.capture import as_module
from torch2xla.graph.ops import op_name, placeholders
from torch2xla.graph.spec import spec_of, tensor_specs
from torch2xla.graph.symbols import bind, symbols_of
from torch2xla.lowering import support
from torch2xla.options import Options
from torch2xla.passes.partition import Partition, Segment, partition
from torch2xla.runtime.crossing import boundary
from torch2xla.runtime.devices import forks, jax_settings
from torch2xla.runtime.devices.discovery import home_device, target_for
from torch2xla.runtime.devices.placement import placement_for
from torch2xla.runtime.fallback import report_fallbacks
from torch2xla.runtime.segment import SegmentRunner
from torch2xla.runtime.weights import residence

# Stands in for a size that depends on data, while asking whether XLA can take an op.
_EXAMPLE_SIZE = 3


@dataclass(frozen=True)
class Plan:
    run: Callable[..., Any]
    partition: Partition
    runners: list[SegmentRunner]
    fallback_ops: list[str]
    # The converter table's generation when this was planned.
    generation: int


class CompiledGraph:
    """Runs a captured graph. Inputs are written by trailing `copy_` nodes, as in AOTAutograd."""

    def __init__(self, graph: fx.Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        # AOTAutograd then passes the inputs as one list.
        self._boxed_call = True
        self.plan: Plan | None = None
        self._planning = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Any:
        args = tuple(inputs)
        inputs.clear()
        # Dynamo has already traced any function mode into the graph.
        with _torch.no_torch_function():
            if _torch.observing_mode_active() or forks.is_forked_child:
                return self._run_in_torch(args)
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

    def _run_in_torch(self, args: Sequence[Any]) -> Any:
        if forks.is_forked_child:
            # PyTorch's own thread pool does not survive a fork either. DataLoader turns it off.
            if self.options.strict or torch.get_num_threads() > 1:
                forks.refuse_in_forked_child("run a compiled model")
            cause = "This process was forked after XLA started, so this model runs in PyTorch."
            warnings.warn(explain(cause, None, forks.FORK_REMEDY), FallbackWarning, 2)
        counters.count("torch_calls")
        if residence.ahead:
            residence.fetch(*args)
        return self.in_torch(*args)

    @cached_property
    def in_torch(self) -> Callable[..., Any]:
        """The graph, op by op in PyTorch."""
        return as_module(self.graph).forward

    def _make_plan(self, args: Sequence[Any]) -> Plan:
        with self._planning:
            if self.plan is not None and self.plan.generation == TABLE.generation:
                return self.plan
            generation, runners = TABLE.generation, []
            home = home_device(tensor_specs([spec_of(node) for node in self.graph.nodes]))
            placement = placement_for(self.options, home)
            target, graph = target_for(home, placement), self.graph
            if placement is not None:
                graph = boundary.with_saved_views_made(graph)

            def make_runner(segment: Segment) -> SegmentRunner:
                runners.append(SegmentRunner(segment, self.options, placement))
                return runners[-1]

            split = partition(graph, _Support(graph, args, target), make_runner)
            if placement is not None:
                boundary.fetch_only_for_torch(split.graph)
            report_fallbacks(split.fallbacks, self.options.strict)
            ops = [op_name(node.target) for node, _ in split.fallbacks]
            self.plan = Plan(as_module(split.graph).forward, split, runners, ops, generation)
            return self.plan


class _Support:
    """Answers the partitioner's questions at the sizes of the first call."""

    def __init__(self, graph: fx.Graph, args: Sequence[Any], target: Target) -> None:
        specs = tuple(spec_of(node) for node in graph.nodes)
        self.example = dict.fromkeys(symbols_of(specs), _EXAMPLE_SIZE)
        self.example.update(bind(placeholders(graph), args))
        self.target = target

    def why_not(self, node: fx.Node, data_dependent: bool) -> str | None:
        if data_dependent:
            return support.DATA_DEPENDENT
        return support.why_unsupported(node, self.example, self.target)

    def run_time_arguments(self, node: fx.Node) -> tuple[str, ...]:
        return support.run_time_arguments(node, self.example, self.target)
