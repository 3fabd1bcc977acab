"""A segment's padded form, with a program for each bucket in use."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch import Tensor, fx

from torch2xla._support.bounded import MAX_ENTRIES, BoundedTable
from torch2xla.compiler.building import Builder
from torch2xla.compiler.cache.outlines import derived
from torch2xla.compiler.lowering.pipeline import prepare_padded
from torch2xla.compiler.lowering.support import Support
from torch2xla.compiler.passes.padding.cost import Work
from torch2xla.compiler.passes.padding.pad import Padded
from torch2xla.converters import Target
from torch2xla.graph.facts import Origin
from torch2xla.graph.ops import origin_of
from torch2xla.graph.symbols import Sizes
from torch2xla.runtime.linking import Pending, link
from torch2xla.runtime.program import Program
from torch2xla.runtime.sizes.buckets import Bucket, Buckets
from torch2xla.runtime.sizes.ports import Ports, marked_bucket
from torch2xla.runtime.sizes.seen import Extents

_REMEMBERED_SIZES = 1024


def padding_for(
    exact: Builder, sizes: Bucket, target: Target, support: Support
) -> tuple[Padding | None, list[Origin]]:
    """The padded form, unless no size can be padded, and the ops that keep some exact."""

    def pad() -> tuple[list[fx.Graph], Any]:
        example = Sizes(dict(zip(exact.symbols, sizes, strict=True)))
        found, obstacles = prepare_padded(exact.graph, exact.symbols, example, support)
        origins = list(map(origin_of, obstacles))
        return ([found[0]], (origins, found[1], Work(exact.graph))) if found else ([], (origins,))

    setting = "pad", sizes, support.setting
    outlines, (origins, *form) = derived(exact.outline, setting, pad, exact.options)
    return Padding(replace(exact, outline=outlines[0]), target, *form) if form else None, origins


class Padding:
    def __init__(self, builder: Builder, target: Target, padded: Padded, work: Work) -> None:
        self.builder = builder
        self.programs: BoundedTable[tuple[Bucket, Target], Program | Pending] = BoundedTable()
        self._padded = padded
        self._writes = len(builder.outline.written)
        self._ports: BoundedTable[tuple[Bucket, Bucket], Ports] = BoundedTable(_REMEMBERED_SIZES)
        given, is_cpu = builder.options.buckets, target.platform == "cpu"
        multiples = self._batch_multiples()
        self.buckets = Buckets(
            padded, builder.symbols, work, given, multiples, is_cpu, builder.wants_kernels(target)
        )

    def _batch_multiples(self) -> dict[sympy.Symbol, int]:
        rules = self.builder.placement and self.builder.placement.rules
        leading = (port.true.shape[0] for port in self._padded.inputs.values())
        ways = rules.size(rules.data_axes) if rules else 1
        return {size: ways for size in leading if isinstance(size, sympy.Symbol)}

    def compiled(self, target: Target) -> list[Bucket]:
        return [bucket for (bucket, its), _ in self.programs.items() if its == target]

    def choose(self, sizes: Bucket, target: Target, values: Sequence[Any]) -> Bucket | None:
        """None stands for the exact sizes."""
        self.buckets.note(sizes)
        earlier = marked_bucket(values, self._padded)
        if earlier is not None and (not earlier or (bucket := self.buckets.like(sizes, earlier))):
            return bucket if earlier else None
        return self.buckets.choose(sizes, self.compiled(target))

    def compile(
        self,
        bucket: Bucket,
        sizes: Bucket,
        target: Target,
        values: Sequence[Any],
        public: Container[int],
    ) -> Program | Pending:
        tensors = self.builder.numbers.pack(self._ports_for(bucket, sizes).padded_inputs(values))
        return self.programs.put(
            (bucket, target), link(self.builder, bucket, target, tensors, public)
        )

    def ready_for(self, sizes: Bucket, target: Target) -> tuple[Bucket, Program] | None:
        """The best of the programs that are not still being compiled."""
        ready = {
            bucket: program
            for (bucket, its), program in self.programs.items()
            if its == target and isinstance(program, Program)
        }
        bucket = self.buckets.cheapest(sizes, ready)
        return None if bucket is None else (bucket, ready[bucket])

    def warm_up(self, seen: Extents, target: Target, public: Container[int]) -> None:
        compiled = [program for _, program in self.programs.items()]
        layouts = [p.executable.shardings for p in compiled if isinstance(p, Program)]
        inputs = next(filter(None, layouts), ())
        if self.builder.placement is not None and not inputs:
            return
        wanted = [b for b in self.buckets.spanning(seen) if b not in self.compiled(target)]
        # More would push each other out of the table. The largest is kept, and covers the rest.
        room = max(MAX_ENTRIES - len(compiled), 1)
        for bucket in wanted[:: -(-len(wanted) // room) or 1]:
            self.programs.put((bucket, target), link(self.builder, bucket, target, inputs, public))
        self.buckets.is_settled = True

    def run(
        self, program: Program, bucket: Bucket, sizes: Bucket, values: Sequence[Any]
    ) -> list[Tensor]:
        ports = self._ports_for(bucket, sizes)
        inputs = ports.padded_inputs(values)
        return ports.cut_results(values, inputs, program(self.builder.numbers.pack(inputs)))

    def _ports_for(self, bucket: Bucket, sizes: Bucket) -> Ports:
        at = self.buckets.at
        return self._ports.obtain(
            (bucket, sizes), lambda: Ports(self._padded, at(bucket), at(sizes), self._writes)
        )
