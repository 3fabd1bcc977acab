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
from torch2xla.capture.linking import Linked, Weights, build_graph, relink
from torch2xla.capture.mending import mend
from torch2xla.compiler.cache import library
from torch2xla.options import Contract, Options
from torch2xla.runtime.compiled_graph import Run
from torch2xla.runtime.weights import frozen
from torch2xla.runtime.weights.declaring import Inputs


def compile_dynamo_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    contract: Contract | None = None,
    builder: Callable[..., Run] = build_graph,
) -> Linked:
    """`builder` is for a caller that wants to see the graphs."""
    library.start_if_likely(options)
    inputs = Inputs.of(module, mend(module, example_inputs, options.strict))
    contract = replace(contract or Contract(), resizable_results=_torch.ends_in_graph_break(module))
    is_symbolic = any(isinstance(value, SymInt) for value in inputs.values)
    weights = Weights(inputs, options, contract, is_symbolic, builder)
    if weights.is_frozen:
        frozen.refuse_gradients(module)
    weights.prepare()
    with waiting(f"tracing {len(module.graph.nodes):,} calls to aten ops"):
        run, lasting, digest = traced_or_in_torch(
            module, inputs.values, weights.build, options, inputs.weights()
        )
    if isinstance(lasting, str):
        return Linked(weights.around(run), lasting)
    return Linked(weights.around(run), partial(relink, lasting, contract, is_symbolic), digest)
