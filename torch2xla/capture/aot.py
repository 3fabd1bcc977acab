"""Runs AOTAutograd over a Dynamo graph, or takes its graphs from the disk cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import aot, autograd
from torch2xla.capture import replaying
from torch2xla.capture.blocks import example
from torch2xla.capture.checkpointing import save_random_draws
from torch2xla.capture.linking import Lasting, runs_of
from torch2xla.capture.mending import mend_tensorified
from torch2xla.capture.packed import PackedModule
from torch2xla.capture.stamping import stamp_out, with_blocks_traced_once
from torch2xla.capture.whole_ops import keep_ops_whole
from torch2xla.compiler.cache.coverage import is_quantized
from torch2xla.compiler.cache.outlines import WholeOutline
from torch2xla.compiler.cache.traces import UNCOVERED, TraceCache
from torch2xla.compiler.passes.decompositions import before_padding
from torch2xla.errors import Error, user_line
from torch2xla.graph.capture import capture, stack_trace
from torch2xla.graph.facts import note
from torch2xla.graph.ops import ancestors
from torch2xla.options import Options
from torch2xla.runtime import fallback
from torch2xla.runtime.autograd.backward import Backward, tangents_of
from torch2xla.runtime.autograd.direct import Traced, as_callable
from torch2xla.runtime.autograd.hooked import Handover, hooked
from torch2xla.runtime.autograd.replay import Replay
from torch2xla.runtime.compiled_graph import Build, Run
from torch2xla.runtime.overlap import shares_memory, while_overlapping_alike

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, torch.SymInt)
_IN_TORCH = "its graph runs in PyTorch"
_WRAPPED = (
    "its graph returns a view of another result or of an input, or changes an input that needs a "
    "gradient"
)
_SUBCLASSES = "it has tensor subclasses, other than torchao's weights in inference"


class Aten(NamedTuple):
    run: Callable[..., Any]
    # A string says why a later process would have to trace again.
    lasting: Lasting | str
    digest: str | None = None


def traced_or_in_torch(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    build: Build,
    options: Options,
    weights: Collection[int],
) -> Aten:
    if (name := aot.function_inlined_under_grad(module)) is not None:
        cause = f"Under torch.func's gradients, Dynamo would ignore the backward of {name}."
        fallback.announce(fallback.Reason(cause, line=_first_line(module)), options.strict)
        raise aot.SkipFrame(cause)
    try:
        if _hides_a_gradient(module):
            reason = fallback.INTERMEDIATE._replace(line=_first_line(module))
            return Aten(fallback.instead(module, reason, options.strict), _IN_TORCH)
        found = to_aten(module, inputs, build, options, weights)
        return found._replace(run=fallback.guarded(found.run, module, options.strict))
    except (Error, *aot.FOR_DYNAMO):
        raise
    except Exception as error:
        return Aten(
            fallback.untraced(module, error, _first_line(module), options.strict), _IN_TORCH
        )
    finally:
        autograd.make_eager(module)


def _hides_a_gradient(module: fx.GraphModule) -> bool:
    """Autograd sees no path from one result of a compiled graph to another."""
    operands = {n for n in aot.operands_of_pending_grad(module) if n.op != "placeholder"}
    return not operands.isdisjoint(ancestors(x for n in operands for x in n.all_input_nodes))


def _first_line(module: fx.GraphModule) -> str | None:
    # In torch 2.11 an input has a trace too, which can end in the wrapper.
    calls = (node for node in module.graph.nodes if node.op != "placeholder")
    return user_line(next(filter(None, map(stack_trace, calls)), None))


def to_aten(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    build: Build,
    options: Options,
    weights: Collection[int] = (),
) -> Aten:
    """The Dynamo graph as a differentiable callable that runs what `build` makes."""
    keep_ops_whole(module, options)
    replay = Replay(module, inputs, _first_line(module), options.strict)
    tracer = _Tracer(build, weights, replay)
    if shares_memory(inputs):
        with aot.views_by_strides():
            run = tracer.trace(module, inputs)
        run = while_overlapping_alike(run, module, inputs) if tracer.has_merged else run
        return Aten(run, "two of its tensors share memory")
    parts = list(map(_torch.paths_to_parts, inputs))
    others = [value for value in inputs if type(value) not in _PLAIN_TYPES]
    if (
        not all(map(is_quantized, others))
        or _gives_a_subclass(module)
        or _torch.transforms_active()
    ):
        return Aten(tracer.trace(module, inputs), _SUBCLASSES)
    cache = TraceCache(options, module, inputs, "backend", sorted(weights))
    if (traced := cache.load()) is not None:
        runs = runs_of(traced, build)
    else:
        wrapped = tracer.trace(module, inputs, is_plain=not others)
        if (traced := tracer.without_wrappers(parts)) is None:
            return Aten(wrapped, _SUBCLASSES if others else _WRAPPED)
        cache.store(traced)
        runs = tracer.runs
    lasting = Lasting(traced, PackedModule(module), replay.line) if cache.digest else UNCOVERED
    return Aten(as_callable(traced, runs, inputs, replay), lasting, cache.digest)


def _gives_a_subclass(module: fx.GraphModule) -> bool:
    results = map(example, module.graph.output_node().all_input_nodes)
    return any(hasattr(result, "__tensor_flatten__") for result in results)


class _Tracer:
    """Captures and builds each graph that AOTAutograd gives."""

    def __init__(self, build: Build, weights: Collection[int], replay: Replay) -> None:
        self._build, self._weights, self._replay = build, weights, replay
        self._handover = Handover()
        self._outlines: list[WholeOutline] = []
        self.runs: list[Any] = []
        self.has_merged = False
        self._first_saved: int | None = None
        self._differentiable: list[bool] | None = None
        self._tangent_strides: list[list[int]] = []
        self._written: dict[int, bool] = {}
        self._draws: list[str] = []

    def trace(
        self, module: fx.GraphModule, inputs: Sequence[Any], is_plain: bool = False
    ) -> Callable[..., Any]:
        # Fallbacks, dispatch modes and messages should see the user's own ops.
        is_symbolic = any(isinstance(value, torch.SymInt) for value in inputs)
        decompositions = before_padding() if is_symbolic else None

        def trace(inputs: Sequence[Any]) -> Callable[..., Any]:
            self._outlines, self.runs, self._first_saved = [], [], None
            return aot.trace(
                module,
                inputs,
                fw_compiler=self._forward,
                bw_compiler=self._backward,
                partition_fn=self._partition,
                decompositions=decompositions,
            )

        wrapped = with_blocks_traced_once(module, trace, inputs, decompositions, is_plain)
        if self._first_saved is None:
            return wrapped
        return hooked(wrapped, self._replay, dict.fromkeys(self._written, True), self._handover)

    def without_wrappers(self, parts: list[list[str]]) -> Traced | None:
        """The graphs, if calling them is all that AOTAutograd's run-time wrappers would do."""
        needs_backward = self._first_saved is not None
        if self._differentiable is None or len(self._outlines) != 1 + needs_backward:
            return None
        tracked = [i for i, wanted in enumerate(self._differentiable) if wanted and needs_backward]
        tangents = dict(zip(tracked, self._tangent_strides, strict=False))
        traced = Traced(
            self._outlines, self._first_saved, tangents, self._written, len(self._draws), parts
        )
        is_whole = len(tracked) == len(self._tangent_strides) and traced.is_consistent()
        return traced if is_whole else None

    def _partition(self, joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        mend_tensorified(joint)
        stamp_out(joint)
        save_random_draws(joint)
        self._draws = replaying.forward_draws(joint.graph)
        self._first_saved = kwargs["num_fwd_outputs"]
        return aot.default_partition(joint, *args, **kwargs)

    def _forward(self, module: fx.GraphModule, _: Any) -> Run:
        if self._first_saved is None:
            mend_tensorified(module)
        stamp_out(module)
        aot.keep_saved_tensors()
        # AOTAutograd takes one base in place of written inputs that overlap, and cuts them from it.
        cuts = module.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
        self.has_merged = any(cut.all_input_nodes[0].op == "placeholder" for cut in cuts)
        self._differentiable = aot.differentiable_outputs()
        graph = capture(module, self._weights)
        note(graph.output_node(), first_saved=self._first_saved)
        if self._first_saved is not None:
            self._written = replaying.written_inputs(graph, aot.written_inputs(module))
            replaying.return_draws(graph, self._draws)
        run = self._build(outline := WholeOutline(graph))
        return self._boxed(outline, run, partial(self._handover.forward, run, len(self._draws)))

    def _backward(self, module: fx.GraphModule, _: Any) -> Run:
        self._tangent_strides = list(map(aot.traced_strides, tangents_of(module.graph)))
        run = Backward(outline := WholeOutline(capture(module, self._weights)), self._build)
        return self._boxed(outline, run, partial(self._handover.backward, run))

    def _boxed(self, outline: WholeOutline, run: Any, for_wrappers: Any) -> Run:
        self._outlines.append(outline)
        self.runs.append(run)
        for_wrappers._boxed_call = True
        return for_wrappers
