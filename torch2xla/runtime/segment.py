"""Runs one XLA segment: picks the program for the call's sizes, compiling it if it is due."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, fx

from torch2xla._support.bounded import BoundedTable
from torch2xla._support.waiting import waiting
from torch2xla.compiler.building import Builder
from torch2xla.compiler.lowering.support import Support, Unlowerable
from torch2xla.compiler.targets.discovery import home_device
from torch2xla.compiler.targets.placement import target_for
from torch2xla.converters import Target
from torch2xla.errors import CompileError, summary, user_line
from torch2xla.graph.capture import as_module
from torch2xla.graph.facts import Origin, facts
from torch2xla.graph.ops import shares_a_seed
from torch2xla.options import Options
from torch2xla.runtime import fallback
from torch2xla.runtime.interrupts import Commit
from torch2xla.runtime.linking import Pending, link
from torch2xla.runtime.program import Program
from torch2xla.runtime.sizes.buckets import Bucket
from torch2xla.runtime.sizes.ladder import Demand
from torch2xla.runtime.sizes.padding import Padding, padding_for
from torch2xla.runtime.sizes.ports import mark_bucket
from torch2xla.runtime.sizes.seen import Extents

log = logging.getLogger(__name__)

# Takes the segment's inputs.
Run = Callable[..., Any]
# What there is for a shape.
Choice = Program | Pending | Run

# The inputs of graphs of fixed sizes. Once Dynamo has a symbolic graph, it sends them there too.
_had_a_program: BoundedTable[Any, bool] = BoundedTable()
_runners: weakref.WeakSet[SegmentRunner] = weakref.WeakSet()


class Shape(NamedTuple):
    """What selects a program."""

    sizes: tuple[int, ...]
    target: Target


def forget_programs() -> None:
    """Dynamo holds its graphs even after a reset, and a process can map only so many programs."""
    for runner in list(_runners):
        for table in runner.tables:
            for _, program in table.items():
                if isinstance(program, Pending):
                    program.executable.cancel()
            table.clear()
    _had_a_program.clear()


def runners_with(options: Options) -> list[SegmentRunner]:
    return [runner for runner in list(_runners) if runner.builder.options is options]


def _tensor_shapes(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(sorted(value.shape for value in values if isinstance(value, Tensor)))


class SegmentRunner:
    def __init__(
        self,
        builder: Builder,
        support: Support,
        without: Callable[[fx.Graph, Mapping[str, str]], Run],
    ) -> None:
        """`without` runs a graph with the ops that it is given left to PyTorch."""
        self.__name__ = self.__qualname__ = "xla_segment"
        self.builder, options, placement = builder, builder.options, builder.placement
        # The results that the user gets. Others may stay on a device that torch cannot see.
        self.public_results: set[int] = set()
        self.programs: BoundedTable[Any, Choice] = BoundedTable()
        self._support, self._without = support, without
        self._count = len(builder.symbols)
        self._device = home_device(builder.outline.kinds)
        self._demand = Demand()
        self.padding: Padding | None = None
        # The ops that keep some sizes exact.
        self.unpadded: list[Origin] = []
        # Each process of a mesh has only its own part of a batch, which it could not pad alone.
        is_whole_here = placement is None or not placement.spans_processes
        self._may_pad = bool(builder.symbols) and options.new_shapes == "auto" and is_whole_here
        self._has_warned = False
        # What runs every new shape, once a compile has failed in the background.
        self._after_failure: Run | None = None
        self._lock = threading.RLock()
        _runners.add(self)

    def __call__(self, *args: Any) -> Any:
        builder, count = self.builder, self._count
        shape = Shape(args[:count], target_for(self._device, builder.placement))
        program = self.programs.get(shape)
        if not count and isinstance(program, Program):
            return program(builder.numbers.pack(args))
        values, bucket = args[count:], None
        with self._lock:
            self._demand.begin_call()
            if (padding := self._padding(shape)) and program is None:
                bucket, program = self._padded_program(padding, shape, values)
            program = program or self.programs.get(shape) or self._for_new_shape(shape, values)
            if isinstance(program, Pending):
                bucket, program = self._meanwhile(bucket, shape)
        if not isinstance(program, Program):
            return program(*args)
        if padding and bucket:
            results = padding.run(program, bucket, shape.sizes, values)
        else:
            results = program(builder.numbers.pack(values))
        if padding and len(self.public_results) < len(results):
            chosen = dict(zip(builder.symbols, bucket or (), strict=False))
            mark_bucket(results, self.public_results, chosen)
        return results

    @property
    def tables(self) -> list[BoundedTable[Any, Any]]:
        return [self.programs, *([self.padding.programs] if self.padding else [])]

    def warm_up(self, seen: Extents) -> None:
        """Compiles the buckets that span these sizes, and waits for the background."""
        with self._lock:
            if self.padding:
                target = target_for(self._device, self.builder.placement)
                try:
                    self.padding.warm_up(seen, target, self.public_results)
                except (CompileError, Unlowerable) as error:
                    self._give_up_padding(error)
            pending = [p for t in self.tables for _, p in t.items() if isinstance(p, Pending)]
        # Other threads' calls go on meanwhile.
        wait([program.executable for program in pending])
        with self._lock:
            self._collect()

    def _meanwhile(
        self, bucket: Bucket | None, shape: Shape
    ) -> tuple[Bucket | None, Program | Run]:
        """What runs a call whose own program was left to the background."""
        self._collect()
        if not bucket and not isinstance(own := self.programs.get(shape), Pending | None):
            return None, own
        ready = self.padding and self.padding.ready_for(*shape)
        return ready or (None, self._after_failure or self._in_torch)

    def _collect(self) -> None:
        """Puts what the background has finished in the place of its Pending."""
        for table in self.tables:
            for key, pending in table.items():
                if isinstance(pending, Pending) and pending.is_finished:
                    try:
                        table.put(key, pending.finish(pending.executable.result()))
                    except (CompileError, Unlowerable) as error:
                        self._after_failure = self._after_failure or self._around(error, error.op)
                        table.put(key, self._after_failure)

    def _padding(self, shape: Shape) -> Padding | None:
        builder = self.builder
        if self._may_pad:
            self._may_pad = False
            try:
                with waiting(builder.activity(shape.sizes)):
                    self.padding, self.unpadded = padding_for(builder, *shape, self._support)
            except Exception as error:
                self._give_up_padding(error)
        return self.padding

    def _give_up_padding(self, error: Exception) -> None:
        """Exact sizes are always right, so this is no error even under strict=True."""
        log.debug("Padding failed", exc_info=error)
        cause = f"This graph could not be padded: {summary(error)}"
        fallback.report(cause, user_line(), "Its sizes stay exact. Please report this.", False)
        self.padding = None

    def _padded_program(
        self, padding: Padding, shape: Shape, values: Sequence[Any]
    ) -> tuple[Bucket | None, Choice | None]:
        sizes, target = shape
        if (bucket := padding.choose(sizes, target, values)) is None:
            is_served = self._waiting_key(shape) in self._served()
            return None, (self._exact_program(shape, values) if is_served else None)
        if (program := padding.programs.get((bucket, target))) is not None:
            return bucket, program
        if self._after_failure or not self._is_due(shape, values):
            return None, self._after_failure
        self._log_compile(bucket)
        try:
            return bucket, padding.compile(bucket, sizes, target, values, self.public_results)
        except (CompileError, Unlowerable) as error:
            # If an op is at fault and not its padding, this says so.
            exact = self._exact_program(shape, values)
            if isinstance(exact, Program | Pending):
                self._give_up_padding(error)
            self.padding = None
            return None, exact

    def _for_new_shape(self, shape: Shape, values: Sequence[Any]) -> Choice:
        if self._after_failure or self._is_due(shape, values):
            self._demand.forget(self._waiting_key(shape))
            return self._exact_program(shape, values)
        if not self._has_warned and self._reason_to_wait:
            fallback.announce(self._reason_to_wait)
            self._has_warned = True
        return self._in_torch

    def _waiting_key(self, shape: Shape) -> tuple[int, ...]:
        """The sizes that have to recur before they are compiled."""
        return self.padding.buckets.exact_part(shape.sizes) if self.padding else shape.sizes

    def _served(self) -> set[tuple[int, ...]]:
        return {self._waiting_key(Shape(*key)) for t in self.tables for key, _ in t.items()}

    def _is_due(self, shape: Shape, values: Sequence[Any]) -> bool:
        policy = self.builder.options.new_shapes
        served, key = self._served(), self._waiting_key(shape)
        return (
            not served
            or key in served
            or policy == "compile"
            or not self._reason_to_wait
            or _had_a_program.get(_tensor_shapes(values)) is not None
            or (policy == "auto" and self._demand.is_due(key))
        )

    @cached_property
    def _reason_to_wait(self) -> fallback.Reason | None:
        return fallback.for_new_shape(self.builder, self.unpadded)

    def _exact_program(self, shape: Shape, values: Sequence[Any]) -> Choice:
        return self.programs.put(shape, self._compile(shape, values))

    def _compile(self, shape: Shape, values: Sequence[Any]) -> Choice:
        builder = self.builder
        if self._after_failure:
            return self._after_failure
        if not self._count:
            _had_a_program.put(_tensor_shapes(values), True)
        self._log_compile(shape.sizes)
        try:
            tensors = builder.numbers.pack(values)
            return link(builder, shape.sizes, shape.target, tensors, self.public_results)
        except (CompileError, Unlowerable) as error:
            if builder.options.strict:
                raise
            with waiting(builder.activity(shape.sizes)):
                return self._around(error, error.op or builder.blame(*shape))

    def _log_compile(self, sizes: Sequence[int]) -> None:
        why = "a new shape" if self._served() else "its first call"
        bindings = dict(zip(self.builder.symbols, sizes, strict=True)) or ""
        log.info("Compiling a graph of %d ops for %s %s", self.builder.outline.size, why, bindings)

    def _around(self, error: CompileError | Unlowerable, op: str | None) -> Run:
        """Leaves the op that failed to PyTorch, or the whole segment if none is to blame."""
        graph, failed = self.builder.graph, self._support.failed
        is_one_op = op not in failed and any(facts(n).origin.op == op for n in graph.nodes)
        leaving = [n for n in graph.nodes if not is_one_op or facts(n).origin.op == op]
        if any(map(shares_a_seed, leaving)):
            raise error  # its other half would draw another dropout mask
        if op and is_one_op:
            return self._without(graph, {**failed, op: error.reason})
        fallback.announce(fallback.for_failed_compile(graph, error.reason))
        return self._in_torch

    @cached_property
    def _in_torch(self) -> Run:
        forward = as_module(self.builder.graph).forward
        writes = self.builder.outline.written

        def run(*args: Any) -> Any:
            with Commit() as commit:
                if writes:
                    commit.begin()
                return fallback.run_in_torch(forward, args)

        return run
