"""The torch.compile backend. Dynamo finds it through the torch_dynamo_backends entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

from torch2xla._compat import _torch
from torch2xla.cache.folder import DiskCache
from torch2xla.options import Options, parse_options
from torch2xla.runtime import fallback, segment
from torch2xla.runtime.compiled_graph import CompiledGraph
from torch2xla.runtime.crossing import memory
from torch2xla.runtime.weights import declaring as weights
from torch2xla.runtime.weights.frozen import FrozenGraph, frozen_inputs
from torch2xla.tracing.aot import Build, to_aten


def xla_jax(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return compile_dynamo_graph(module, example_inputs, parse_options(options, mode))


def reset() -> None:
    fallback.forget_reports()
    segment.forget_programs()


# torch.compiler.reset() calls this.
xla_jax.reset = reset  # type: ignore[attr-defined]


def compile_dynamo_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    builder: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """`builder` stands in for `build_graph`, for a caller that wants to see the graphs."""
    build: Build = partial(builder or build_graph, options=options)
    placement = weights.placement_of(example_inputs, options)
    if placement is not None:
        # The weights are laid out once there in any case, so freeze has no effect.
        names = weights.weight_names(module, example_inputs, options, placement)
        run = to_aten(module, example_inputs, build, DiskCache.open(options))
        run = weights.on_device(run, names, placement, checks_batch=not options.disposable_state)
        needs_torch = options.verify or _torch.ends_in_graph_break(module)
        return weights.after_fetching(run, everything=True) if needs_torch else run
    if options.freeze:
        build = partial(FrozenGraph, weights=frozen_inputs(module, example_inputs), build=build)
    else:
        # Before autograd holds the parameters, their old memory can still be let go.
        with _torch.neutral_dispatch():
            for example in example_inputs:
                memory.realign(example)
    compiled = to_aten(module, example_inputs, build, DiskCache.open(options), options.strict)
    return weights.after_fetching(compiled)


def build_graph(graph: fx.Graph, options: Options) -> Callable[[list[Any]], Any]:
    """What runs a captured graph, for every entry point."""
    compiled = CompiledGraph(graph, options)
    if not options.verify:
        return compiled
    from torch2xla.verification.verify import VerifiedGraph  # that package imports this module

    return VerifiedGraph(graph, options, compiled)
