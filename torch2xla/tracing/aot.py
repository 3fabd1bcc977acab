"""Runs AOTAutograd over a Dynamo graph, or takes its graphs from the disk cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import aot
from torch2xla.cache.traces import TraceCache
from torch2xla.graph.capture import capture
from torch2xla.graph.facts import note
from torch2xla.graph.ops import placeholders
from torch2xla.options import Options
from torch2xla.passes.decompositions import before_padding
from torch2xla.runtime.overlap import shares_memory
from torch2xla.tracing.checkpointing import save_random_draws
from torch2xla.tracing.direct import Build, Run, Traced, as_callable
from torch2xla.tracing.stamping import stamp_out, with_blocks_traced_once
from torch2xla.tracing.whole_ops import keep_ops_whole

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, torch.SymInt)


def to_aten(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    build: Build,
    options: Options,
    weights: Collection[int] = (),
) -> Callable[..., Any]:
    """The Dynamo graph as a differentiable callable that runs what `build` makes."""
    keep_ops_whole(module, options)
    tracer = _Tracer(build, weights)
    if (
        any(type(value) not in _PLAIN_TYPES for value in inputs)
        or _torch.transforms_active()
        or shares_memory(inputs)
    ):
        return tracer.trace(module, inputs)
    cache = TraceCache(options, module, inputs, "backend", sorted(weights))
    if (traced := cache.load()) is not None:
        return as_callable(traced, list(map(build, traced.graphs)), inputs)
    wrapped = tracer.trace(module, inputs, is_plain=True)
    if (traced := tracer.without_wrappers(len(inputs))) is None:
        return wrapped
    cache.store(traced)
    return as_callable(traced, tracer.runs, inputs)


class _Tracer:
    """Captures and builds each graph that AOTAutograd gives."""

    def __init__(self, build: Build, weights: Collection[int]) -> None:
        self._build, self._weights = build, weights
        self._graphs: list[fx.Graph] = []
        self.runs: list[Run] = []
        self._first_saved: int | None = None
        self._differentiable: list[bool] | None = None
        self._tangent_strides: list[list[int]] = []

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

        return with_blocks_traced_once(module, trace, inputs, decompositions, is_plain)

    def without_wrappers(self, input_count: int) -> Traced | None:
        """The graphs, if calling them is all that AOTAutograd's run-time wrappers would do."""
        needs_backward = self._first_saved is not None
        if self._differentiable is None or len(self._graphs) != 1 + needs_backward:
            return None
        tracked = [i for i, wanted in enumerate(self._differentiable) if wanted and needs_backward]
        traced = Traced(self._graphs, dict(zip(tracked, self._tangent_strides, strict=False)))
        is_whole = len(tracked) == len(self._tangent_strides) and traced.is_consistent(input_count)
        return traced if is_whole else None

    def _partition(self, joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        stamp_out(joint)
        save_random_draws(joint)
        self._first_saved = kwargs["num_fwd_outputs"]
        return aot.default_partition(joint, *args, **kwargs)

    def _forward(self, module: fx.GraphModule, _: Any) -> Run:
        stamp_out(module)
        aot.keep_saved_tensors()
        self._differentiable = aot.differentiable_outputs()
        graph = capture(module, self._weights)
        note(graph.output_node(), first_saved=self._first_saved)
        return self._built(graph)

    def _backward(self, module: fx.GraphModule, _: Any) -> Run:
        tangents = [n for n in placeholders(module.graph) if n.name.startswith("tangents")]
        self._tangent_strides = [aot.traced_strides(n) for n in tangents if "token" not in n.name]
        return self._built(capture(module, self._weights))

    def _built(self, graph: fx.Graph) -> Run:
        run = self._build(graph)
        self._graphs.append(graph)
        self.runs.append(run)

        def boxed(inputs: list[Any]) -> Any:
            return run(inputs)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed
