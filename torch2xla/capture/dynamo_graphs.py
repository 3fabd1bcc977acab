"""Turns one of Dynamo's graphs into a callable, for every entry point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import SymInt, fx

from torch2xla._compat import _torch
from torch2xla._support.waiting import waiting
from torch2xla.capture.aot import Lasting, traced_or_in_torch
from torch2xla.capture.linked import Linked
from torch2xla.capture.mending import mend
from torch2xla.compiler.cache import library
from torch2xla.compiler.cache.outlines import Outline
from torch2xla.options import Contract, Options
from torch2xla.runtime import fallback, segment
from torch2xla.runtime.compiled_graph import Build, CompiledGraph, Run
from torch2xla.runtime.verification.verify import VerifiedGraph
from torch2xla.runtime.weights import declaring, frozen, moving
from torch2xla.runtime.weights.declaring import Inputs


def reset() -> None:
    fallback.forget_reports()
    segment.forget_programs()
    frozen.forget_snapshot()


def build_graph(outline: Outline, options: Options, contract: Contract) -> Run:
    """What runs a captured graph, for every entry point."""
    compiled = CompiledGraph(outline, options, contract)
    return VerifiedGraph(compiled) if options.verify else compiled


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
    weights = _Weights(inputs, options, contract, is_symbolic, builder)
    if weights.is_frozen:
        frozen.refuse_gradients(module)
    weights.prepare()
    with waiting(f"tracing {len(module.graph.nodes):,} calls to aten ops"):
        run, lasting, digest = traced_or_in_torch(
            module, inputs.values, weights.build, options, inputs.weights()
        )
    if isinstance(lasting, str):
        return Linked(weights.around(run), lasting)
    return Linked(weights.around(run), partial(_relink, lasting, contract, is_symbolic), digest)


def _relink(
    lasting: Lasting, contract: Contract, is_symbolic: bool, inputs: Inputs, options: Options
) -> Callable[..., Any]:
    weights = _Weights(inputs, options, contract, is_symbolic, build_graph)
    weights.prepare()
    return weights.around(lasting.link(inputs.values, weights.build, options))


class _Weights:
    """Has a graph's weights placed on a device, frozen, or read where they lie."""

    def __init__(
        self,
        inputs: Inputs,
        options: Options,
        contract: Contract,
        is_symbolic: bool,
        builder: Callable[..., Run],
    ) -> None:
        self._inputs, self._options, self._contract = inputs, options, contract
        self._is_padded = is_symbolic and options.new_shapes == "auto"
        self._placement = declaring.placement_of(inputs.values, options)
        # On a device the weights are laid out once in any case, so freeze has no effect.
        self.is_frozen = options.freeze and self._placement is None
        self.build: Build = partial(builder, options=options, contract=contract)
        if self.is_frozen:
            self.build = partial(frozen.FrozenGraph, build=self.build, options=options)

    def prepare(self) -> None:
        inputs = self._inputs
        if self._placement is not None:
            self._names = declaring.weight_names(inputs, self._options, self._placement)
        elif self.is_frozen:
            frozen.snapshot_models(inputs, self._options)
        else:
            # Before autograd holds the parameters, their old memory can still be let go.
            moving.realign([inputs.values[position] for position in inputs.weights()])

    def around(self, run: Callable[..., Any]) -> Callable[..., Any]:
        placement, contract = self._placement, self._contract
        if placement is not None:
            checks_batch = not (self._is_padded or contract.disposable_state)
            run = declaring.on_device(run, self._names, placement, checks_batch)
        is_placed = placement is not None
        return declaring.fetching(run, is_placed, self._options.verify, contract.resizable_results)
