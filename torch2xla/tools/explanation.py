"""explain: compiles and runs one call, and reports what ran where."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch2xla import errors
from torch2xla._compat._torch import dynamo, pytree
from torch2xla.capture import dynamo_graphs
from torch2xla.capture.dynamo.compiler import Entry, call
from torch2xla.capture.dynamo.frames import DEFAULT_BACKEND
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.capture.linking import build_graph
from torch2xla.compiler.cache.outlines import Outline
from torch2xla.converters.dtypes import JAX_DTYPES
from torch2xla.graph.facts import Origin, Role, facts
from torch2xla.graph.ops import inputs_with, placeholders, where
from torch2xla.graph.spec import TensorSpec, spec_of
from torch2xla.graph.symbols import evaluate
from torch2xla.interop.trees import example_call
from torch2xla.kernels.calls import operations_in
from torch2xla.module import unwrap
from torch2xla.module.pipeline import is_pipeline
from torch2xla.options import Contract, Options
from torch2xla.runtime import fallback
from torch2xla.runtime.compiled_graph import CompiledGraph
from torch2xla.runtime.program import Program
from torch2xla.tools import untouched
from torch2xla.tools.report import Fallback, GraphBreak, GraphReport, ProgramReport, Report


def explain(
    model_or_fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Compiles one call as `wrap` would, and gives a report to print or turn `.to_dict()`.

    `options` are `wrap`'s, and `stablehlo=True` adds each program's code. Unless the model is in
    eval mode, a result that needs gradients gets its backward pass too. The model, the arguments
    and torch's random state are the same afterwards.
    """
    target = unwrap(model_or_fn)
    if not callable(target):
        cause = f"explain takes a module or a function, and got {target!r:.80}."
        raise errors.OptionError(errors.explain(cause, errors.user_line(), ""))
    if is_pipeline(target):
        cause = f"explain reports on one model's call, and {type(target).__name__} is a pipeline."
        remedy = (
            "Pass a model inside it, such as pipe.unet or pipe.model, with that model's inputs."
        )
        raise errors.OptionError(errors.explain(cause, errors.user_line(), remedy))
    with_code = options.pop("stablehlo", False)
    fullgraph, dynamic = options.pop("fullgraph", False), options.pop("dynamic", None)
    settings = Settings(fullgraph, dynamic, options)
    settings = replace(settings, given={**options, "background": False})
    args, kwargs = untouched.copied_arguments(example_call(args, kwargs))
    modules = untouched.modules_behind(target, (args, kwargs))

    recorder = _Recorder()
    backend = DEFAULT_BACKEND._replace(compile=recorder.compile, audit=recorder.note_start)
    start = time.perf_counter()
    with (
        warnings.catch_warnings(action="ignore", category=errors.FallbackWarning),
        recorder.undo.around(modules),
        dynamo.graph_breaks() as breaks,
    ):
        try:
            result = Entry(call, settings, backend)(target, args, kwargs)
            if not modules or any(module.training for module in modules):
                recorder.run_backward(result)
        finally:
            fallback.forget_reports()  # a real call should still warn of them
    return _report(recorder, breaks, time.perf_counter() - start, with_code)


class _Pass:
    """The forward or backward half of a graph, which notes how it is called."""

    def __init__(self, graph: fx.Graph, run: Any, undo: untouched.Undo) -> None:
        self.run = run
        self.graph, self.calls = graph, 0
        self.parameters: set[str] = set()
        self._written, self._undo = inputs_with(graph, Role.STATE), undo

    def __call__(self, inputs: list[Any]) -> Any:
        self.calls += 1
        pairs = zip(placeholders(self.graph), inputs, strict=True)
        self.parameters = {node.name for node, value in pairs if isinstance(value, nn.Parameter)}
        self._undo.save([inputs[i] for i in self._written])
        return self.run(inputs)

    @property
    def compiled(self) -> CompiledGraph:
        return getattr(self.run, "compiled", self.run)  # verify=True wraps it


@dataclass
class _Recorder:
    undo: untouched.Undo = field(default_factory=untouched.Undo)
    graphs: list[list[_Pass]] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    tracked: dict[int, Tensor] = field(default_factory=dict)
    starts: list[str] = field(default_factory=list)

    def note_start(self, subject: str, outcome: str) -> None:
        self.starts.append(f"{subject}: {outcome}")

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Any:
        passes: list[_Pass] = []

        def build(outline: Outline, options: Options, contract: Contract) -> _Pass:
            run = build_graph(outline, options, contract)
            passes.append(_Pass(outline.graph, run, self.undo))
            return passes[-1]

        self.graphs.append(passes)
        self.files |= dynamo.traced_files()
        self.tracked.update({id(t): t for t in inputs if getattr(t, "requires_grad", False)})
        return dynamo_graphs.compile_dynamo_graph(
            module, inputs, options, Contract(always_compiles=True), build
        )

    def run_backward(self, result: Any) -> None:
        leaves = pytree.tree_leaves(result)
        outputs = [t for t in leaves if isinstance(t, Tensor) and t.grad_fn is not None]
        has_run = any(part.calls for passes in self.graphs for part in passes[1:])
        if outputs and self.tracked and not has_run:
            ones = list(map(torch.ones_like, outputs))
            torch.autograd.grad(outputs, list(self.tracked.values()), ones, allow_unused=True)


def _report(
    recorder: _Recorder, breaks: list[tuple[str, str]], seconds: float, with_code: bool
) -> Report:
    graphs = []
    fallbacks: list[Any] = []
    exact_sizes: list[Any] = []
    for passes in recorder.graphs:
        ran = [part for part in passes if part.calls]
        if not ran:
            continue
        programs: list[Any] = []
        for direction, part in zip(("forward", "backward"), ran, strict=False):
            programs += _programs(part.compiled, direction, part.parameters, with_code)
            if plan := part.compiled.plan:
                fallbacks += (_fallback(origin, reason) for origin, reason in plan.fallbacks)
                unpadded = (origin for runner in plan.runners for origin in runner.unpadded)
                exact_sizes += (_fallback(op, "has no rule for padding here") for op in unpadded)
        ops = [node for node in ran[0].graph.nodes if node.op == "call_function"]
        line = next((where(node) for node in ops if facts(node).origin.stack_trace), None)
        graphs.append(GraphReport(line, len(ops), ran[0].calls, programs))

    # Dynamo meets a break again in each frame on the way down to it.
    first_reasons: dict[str | None, str] = {}
    for reason, stack in breaks:
        first_reasons.setdefault(errors.user_line(stack), _headline(reason))
    programs = [program for graph in graphs for program in graph.programs]
    return Report(
        graphs=graphs,
        graph_breaks=[GraphBreak(reason, line) for line, reason in first_reasons.items()],
        fallbacks=list({(f.op, f.where): f for f in reversed(fallbacks)}.values())[::-1],
        traced_files=sorted(path for path in recorder.files if not path.startswith("<")),
        compile_seconds=sum(program.compile_seconds for program in programs),
        total_seconds=seconds,
        exact_sizes=list(dict.fromkeys(exact_sizes)),
        warm_start=list(dict.fromkeys(recorder.starts)),
        flops=sum(program.flops or 0 for program in programs),
    )


def _fallback(origin: Origin, reason: str) -> Fallback:
    return Fallback(origin.op, reason, errors.user_line(origin.stack_trace), origin.module_path)


def _headline(reason: str) -> str:
    """Dynamo's title and explanation, without its hints for its own developers."""
    if reason.startswith("generic_jump"):
        return "Data-dependent branching: Python tests a tensor's value."
    title, *rest = (line.strip() for line in reason.strip().splitlines() or [""])
    detail = next((line for line in rest if line.startswith("Explanation: ")), "")
    return ": ".join(filter(None, [title, detail.removeprefix("Explanation: ")]))


def _programs(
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
    flops = (compiled.cost_analysis() or {}).get("flops", 0.0) + operations_in(compiled)
    return flops if flops >= 0 else None
