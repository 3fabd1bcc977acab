"""Turns one of Dynamo's graphs into a callable, for every entry point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import SymInt, fx

from torch2xla._compat import _torch
from torch2xla._support.waiting import waiting
from torch2xla.capture.aot import traced_or_in_torch
from torch2xla.capture.mending import mend
from torch2xla.compiler.cache import library
from torch2xla.compiler.cache.outlines import Outline
from torch2xla.options import Contract, Options
from torch2xla.runtime import fallback, segment
from torch2xla.runtime.compiled_graph import Build, CompiledGraph, Run
from torch2xla.runtime.verification.verify import VerifiedGraph
from torch2xla.runtime.weights import declaring, frozen, moving


def reset() -> None:
    fallback.forget_reports()
    segment.forget_programs()
    frozen.forget_snapshot()


def build_graph(graph: fx.Graph | Outline, options: Options, contract: Contract) -> Run:
    """What runs a captured graph, for every entry point."""
    compiled = CompiledGraph(graph, options, contract)
    return VerifiedGraph(compiled) if options.verify else compiled


def compile_dynamo_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    contract: Contract | None = None,
    builder: Callable[..., Run] = build_graph,
) -> Callable[..., Any]:
    """`builder` is for a caller that wants to see the graphs."""
    library.start_if_likely(options)
    example_inputs = mend(module, example_inputs, options.strict)
    goes_on_in_torch = _torch.ends_in_graph_break(module)
    contract = replace(contract or Contract(), resizable_results=goes_on_in_torch)
    build: Build = partial(builder, options=options, contract=contract)
    weights = declaring.weight_positions(module, example_inputs)
    placement = declaring.placement_of(example_inputs, options)
    if placement is not None:
        # The weights are laid out once there in any case, so freeze has no effect.
        names = declaring.weight_names(module, example_inputs, options, placement)
    elif options.freeze:
        frozen.refuse_gradients(module)
        frozen.snapshot_models(module, weights, options)
        build = partial(frozen.FrozenGraph, build=build, options=options)
    else:
        # Before autograd holds the parameters, their old memory can still be let go.
        moving.realign([example_inputs[position] for position in weights])
    with waiting(f"tracing {len(module.graph.nodes):,} calls to aten ops"):
        run = traced_or_in_torch(module, example_inputs, build, options, weights)
    if placement is not None:
        is_padded = options.new_shapes == "auto" and any(
            isinstance(x, SymInt) for x in example_inputs
        )
        checks_batch = not (is_padded or contract.disposable_state)
        run = declaring.on_device(run, names, placement, checks_batch)
    return declaring.fetching(run, placement is not None, options.verify, goes_on_in_torch)
