"""Runs AOTAutograd over a Dynamo graph, or takes its graphs from the disk cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import aot, autograd
from torch2xla.capture import replaying
from torch2xla.capture.checkpointing import save_random_draws
from torch2xla.capture.mending import mend_tensorified
from torch2xla.capture.stamping import stamp_out, with_blocks_traced_once
from torch2xla.capture.whole_ops import keep_ops_whole
from torch2xla.compiler.cache.traces import TraceCache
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


def traced_or_in_torch(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    build: Build,
    options: Options,
    weights: Collection[int],
) -> Callable[..., Any]:
    if (name := aot.function_inlined_under_grad(module)) is not None:
        cause = f"Under torch.func's gradients, Dynamo would ignore the backward of {name}."
        fallback.announce(fallback.Reason(cause, line=_first_line(module)), options.strict)
        raise aot.SkipFrame(cause)
    try:
        if _hides_a_gradient(module):
            reason = fallback.INTERMEDIATE._replace(line=_first_line(module))
            return fallback.instead(module, reason, options.strict)
        compiled = to_aten(module, inputs, build, options, weights)
        return fallback.guarded(compiled, module, options.strict)
    except (Error, *aot.FOR_DYNAMO):
        raise
    except Exception as error:
        return fallback.untraced(module, error, _first_line(module), options.strict)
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
) -> Callable[..., Any]:
    """The Dynamo graph as a differentiable callable that runs what `build` makes."""
    keep_ops_whole(module, options)
    replay = Replay(module, inputs, _first_line(module), options.strict)
    tracer = _Tracer(build, weights, replay)
    if shares_memory(inputs):
        with aot.views_by_strides():
            run = tracer.trace(module, inputs)
        return while_overlapping_alike(run, module, inputs) if tracer.has_merged else run
    if any(type(value) not in _PLAIN_TYPES for value in inputs) or _torch.transforms_active():
        return tracer.trace(module, inputs)
    cache = TraceCache(options, module, inputs, "backend", sorted(weights))
    if (traced := cache.load()) is not None:
        forward, *backward = traced.graphs
        runs = [build(forward), *(Backward(graph, build) for graph in backward)]
        return as_callable(traced, runs, inputs, replay)
    wrapped = tracer.trace(module, inputs, is_plain=True)
    if (traced := tracer.without_wrappers(len(inputs))) is None:
        return wrapped
    cache.store(traced)
    return as_callable(traced, tracer.runs, inputs, replay)


class _Tracer:
    """Captures and builds each graph that AOTAutograd gives."""

    def __init__(self, build: Build, weights: Collection[int], replay: Replay) -> None:
        self._build, self._weights, self._replay = build, weights, replay
        self._handover = Handover()
        self._graphs: list[fx.Graph] = []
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
            self._graphs, self.runs, self._first_saved = [], [], None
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

    def without_wrappers(self, input_count: int) -> Traced | None:
        """The graphs, if calling them is all that AOTAutograd's run-time wrappers would do."""
        needs_backward = self._first_saved is not None
        if self._differentiable is None or len(self._graphs) != 1 + needs_backward:
            return None
        tracked = [i for i, wanted in enumerate(self._differentiable) if wanted and needs_backward]
        tangents = dict(zip(tracked, self._tangent_strides, strict=False))
        traced = Traced(self._graphs, tangents, self._written, len(self._draws))
        is_whole = len(tracked) == len(self._tangent_strides) and traced.is_consistent(input_count)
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
        run = self._build(graph)
        return self._boxed(graph, run, partial(self._handover.forward, run, len(self._draws)))

    def _backward(self, module: fx.GraphModule, _: Any) -> Run:
        self._tangent_strides = list(map(aot.traced_strides, tangents_of(module.graph)))
        run = Backward(capture(module, self._weights), self._build)
        return self._boxed(run.graph, run, partial(self._handover.backward, run))

    def _boxed(self, graph: fx.Graph, run: Any, for_wrappers: Any) -> Run:
        self._graphs.append(graph)
        self.runs.append(run)
        for_wrappers._boxed_call = True
        return for_wrappers
