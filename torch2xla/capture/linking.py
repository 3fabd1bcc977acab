"""Joins captured graphs to the runtime, whether they were just traced or come from a record.

A start from records imports this module, and none of those that trace.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch2xla.capture.packed import PackedModule
from torch2xla.compiler.cache.outlines import Outline
from torch2xla.options import Contract, Options
from torch2xla.runtime import fallback, segment
from torch2xla.runtime.autograd.backward import Backward
from torch2xla.runtime.autograd.direct import Traced, as_callable
from torch2xla.runtime.autograd.replay import Replay
from torch2xla.runtime.compiled_graph import Build, CompiledGraph, Run
from torch2xla.runtime.verification.verify import VerifiedGraph
from torch2xla.runtime.weights import declaring, frozen, moving
from torch2xla.runtime.weights.declaring import Inputs

# Takes a Dynamo graph's inputs.
Call = Callable[..., Any]
Relink = Callable[[Inputs, Options], Call]


class Linked(NamedTuple):
    """What a backend gives for a Dynamo graph."""

    run: Call
    # It pickles, and gives `run` in a later process. A string says why there is no such thing.
    relink: Relink | str
    # Of the Dynamo graph, by which `verify` compares two traces.
    digest: str | None = None

    def within(self, wrapper: Callable[..., Call], *facts: Any) -> Linked:
        """Has `wrapper(run, *facts)` stand in for `run`, now and in a later process."""
        inner = self.relink
        relink = inner if isinstance(inner, str) else partial(_wrapped, wrapper, facts, inner)
        return Linked(wrapper(self.run, *facts), relink, self.digest)


def _wrapped(
    wrapper: Callable[..., Call], facts: Any, inner: Relink, inputs: Inputs, options: Options
) -> Call:
    return wrapper(inner(inputs, options), *facts)


def reset() -> None:
    fallback.forget_reports()
    segment.forget_programs()
    frozen.forget_snapshot()


def build_graph(outline: Outline, options: Options, contract: Contract) -> Run:
    """What runs a captured graph, for every entry point."""
    compiled = CompiledGraph(outline, options, contract)
    return VerifiedGraph(compiled) if options.verify else compiled


@dataclass(frozen=True)
class Lasting:
    """All that it takes to run a Dynamo graph in a later process."""

    traced: Traced
    module: PackedModule
    line: str | None

    def link(self, inputs: Sequence[Any], build: Build, options: Options) -> Call:
        replay = Replay(self.module, inputs, self.line, options.strict)
        run = as_callable(self.traced, runs_of(self.traced, build), inputs, replay)
        return fallback.guarded(run, self.module, options.strict)


def runs_of(traced: Traced, build: Build) -> list[Any]:
    forward, *backward = traced.outlines
    return [build(forward), *(Backward(outline, build) for outline in backward)]


def relink(
    lasting: Lasting, contract: Contract, is_symbolic: bool, inputs: Inputs, options: Options
) -> Call:
    weights = Weights(inputs, options, contract, is_symbolic, build_graph)
    weights.prepare()
    return weights.around(lasting.link(inputs.values, weights.build, options))


class Weights:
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

    def around(self, run: Call) -> Call:
        placement, contract = self._placement, self._contract
        if placement is not None:
            checks_batch = not (self._is_padded or contract.disposable_state)
            run = declaring.on_device(run, self._names, placement, checks_batch)
        is_placed = placement is not None
        return declaring.fetching(run, is_placed, self._options.verify, contract.resizable_results)
