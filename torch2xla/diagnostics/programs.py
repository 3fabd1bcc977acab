"""Reads the shapes, costs and code of a graph's XLA programs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from torch2xla._compat import _jax
from torch2xla.converters import Target
from torch2xla.converters.dtypes import JAX_DTYPES
from torch2xla.diagnostics.report import ProgramReport
from torch2xla.graph.ops import placeholders
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of
from torch2xla.graph.symbols import evaluate
from torch2xla.lowering.prepare import prepare
from torch2xla.lowering.walker import Walker
from torch2xla.passes.partition import Segment
from torch2xla.runtime.compiled_graph import CompiledGraph


def program_reports(
    graph: CompiledGraph, direction: str, parameters: set[str], with_code: bool
) -> Iterator[ProgramReport]:
    for runner in graph.plan.runners if graph.plan else ():
        for (sizes, target), program in runner.programs.items():
            if isinstance(program, Exception):
                continue
            bindings = dict(zip(runner.segment.symbols, sizes, strict=True))
            inputs = (n for n in placeholders(runner.segment.graph) if n.name not in parameters)
            compiled = program.executable.compiled
            memory = compiled.memory_analysis()
            yield ProgramReport(
                direction,
                [_shape(s, bindings) for s in map(spec_of, inputs) if isinstance(s, TensorSpec)],
                program.executable.seconds,
                _flops(compiled),
                getattr(memory, "argument_size_in_bytes", None),
                getattr(memory, "output_size_in_bytes", None),
                getattr(memory, "temp_size_in_bytes", None),
                _lowered(runner.segment, sizes, target).as_text() if with_code else None,
            )


def _shape(spec: TensorSpec, bindings: dict[Any, int]) -> str:
    return f"{JAX_DTYPES[spec.dtype]}{[evaluate(size, bindings) for size in spec.shape]}"


def _flops(compiled: Any) -> float | None:
    flops = (compiled.cost_analysis() or {}).get("flops", 0.0)
    return flops if flops >= 0 else None


def _lowered(segment: Segment, sizes: Sequence[int], target: Target) -> jax.stages.Lowered:
    """The segment lowered once more, since a compiled program keeps only XLA's optimised code."""
    graph = prepare(segment.graph, dict(zip(segment.symbols, sizes, strict=True)), target)

    def abstract(spec: Any) -> jax.ShapeDtypeStruct:
        if isinstance(spec, ScalarSpec):
            return jax.ShapeDtypeStruct((), np.dtype(spec.kind))
        return jax.ShapeDtypeStruct(spec.shape, JAX_DTYPES[spec.dtype])

    def main(key: jax.Array, *arrays: jax.Array) -> list[Any]:
        return Walker(target, key).run(graph, [*sizes, *arrays])

    inputs = [abstract(spec_of(node)) for node in placeholders(graph)[len(sizes) :]]
    with jax.enable_x64(True), _jax.short_locations():
        return jax.jit(main).lower(jax.eval_shape(jax.random.key, 0), *inputs)
