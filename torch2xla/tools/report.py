"""What `explain` found, as plain data and as text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

_LISTED = 6


@dataclass(frozen=True)
class ProgramReport:
    """One XLA program. The figures are XLA's own estimates, or None where it gives none."""

    direction: str
    # Of the inputs that are not parameters.
    shapes: list[str]
    compile_seconds: float
    flops: float | None
    argument_bytes: int | None
    output_bytes: int | None
    temporary_bytes: int | None
    stablehlo: str | None

    def lines(self) -> Iterator[str]:
        yield f"  {self.direction} program for {_some(self.shapes) or 'no inputs'}"
        yield (
            f"    compiled in {self.compile_seconds:.2f} s; {amount(self.flops, 'FLOP')}; "
            f"memory: {amount(self.argument_bytes, 'B')} in, "
            f"{amount(self.output_bytes, 'B')} out, {amount(self.temporary_bytes, 'B')} temporary"
        )
        yield from (f"    {line}" for line in (self.stablehlo or "").splitlines())


@dataclass(frozen=True)
class GraphReport:
    where: str | None
    ops: int
    calls: int
    programs: list[ProgramReport]


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    where: str | None


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    where: str | None
    module: str


@dataclass(frozen=True, repr=False)
class Report:
    graphs: list[GraphReport]
    graph_breaks: list[GraphBreak]
    fallbacks: list[Fallback]
    traced_files: list[str]
    # Of XLA alone, and of the whole first call.
    compile_seconds: float
    total_seconds: float
    flops: float
    # The ops that keep a symbolic size from being padded.
    exact_sizes: list[Fallback] = field(default_factory=list)
    # For each function that Dynamo traced, whether a new process would have to trace it too.
    warm_start: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data."""
        return asdict(self)

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        programs = [program for graph in self.graphs for program in graph.programs]
        counts: dict[str, list[Any]] = {
            "graph": self.graphs,
            "XLA program": programs,
            "graph break": self.graph_breaks,
            "fallback": self.fallbacks,
        }
        yield ", ".join(f"{len(v)} {noun}{'s' * (len(v) != 1)}" for noun, v in counts.items()) + "."
        yield (
            f"The first call took {self.total_seconds:.2f} s, of which XLA compiled for "
            f"{self.compile_seconds:.2f} s. The programs do {amount(self.flops, 'FLOP')}."
        )
        if not programs:
            yield "Nothing ran on XLA."
        for number, graph in enumerate(self.graphs, 1):
            calls = f", called {graph.calls} times" if graph.calls > 1 else ""
            yield f"\nGraph {number}: {graph.ops} ops{calls}"
            yield from _at(graph.where)
            for program in graph.programs:
                yield from program.lines()
        for graph_break in self.graph_breaks:
            yield f"\nGraph break: {graph_break.reason}"
            yield from _at(graph_break.where)
        for title, ops in (("Runs in PyTorch", self.fallbacks), ("Exact sizes", self.exact_sizes)):
            for op in ops:
                module = f" (in {op.module})" if op.module else ""
                yield f"\n{title}: {op.op}{module} {op.reason}."
                yield from _at(op.where)
        if self.warm_start:
            yield "\nWarm start:"
            yield from (f"  {line}" for line in self.warm_start)
        if self.traced_files:
            yield "\nTraced files:"
            yield from (f"  {path}" for path in self.traced_files)


def _at(where: str | None) -> list[str]:
    return [f"  at {where}"] if where else []


def _some(items: list[str]) -> str:
    runs = [(item, len(list(same))) for item, same in groupby(items)]
    shown = [item if count == 1 else f"{count} x {item}" for item, count in runs[:_LISTED]]
    rest = sum(count for _, count in runs[_LISTED:])
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return f"unknown {unit}"
    power = min((len(str(int(value))) - 1) // 3, 4)
    return f"{value / 1000**power:.3g} {' kMGT'[power].strip()}{unit}"
