"""Reads the shapes, costs and code of a graph's XLA programs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch2xla.converters.dtypes import JAX_DTYPES
from torch2xla.graph.ops import placeholders
from torch2xla.graph.spec import TensorSpec, spec_of
from torch2xla.graph.symbols import evaluate
from torch2xla.runtime.compiled_graph import CompiledGraph
from torch2xla.runtime.program import Program
from torch2xla.tools.report import ProgramReport


def program_reports(
    graph: CompiledGraph, direction: str, parameters: set[str], with_code: bool
) -> Iterator[ProgramReport]:
    for runner in graph.plan.runners if graph.plan else ():
        padded = runner.padding.programs.items() if runner.padding else []
        for (sizes, _), program in (*runner.programs.items(), *padded):
            if not isinstance(program, Program):
                continue
            bindings = dict(zip(runner.builder.symbols, sizes, strict=True))
            inputs = (n for n in placeholders(runner.builder.graph) if n.name not in parameters)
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
                program.executable.lower().as_text() if with_code else None,
            )


def _shape(spec: TensorSpec, bindings: dict[Any, int]) -> str:
    return f"{JAX_DTYPES[spec.dtype]}{[evaluate(size, bindings) for size in spec.shape]}"


def _flops(compiled: Any) -> float | None:
    flops = (compiled.cost_analysis() or {}).get("flops", 0.0)
    return flops if flops >= 0 else None
