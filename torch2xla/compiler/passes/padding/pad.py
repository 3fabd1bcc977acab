"""The padding pass: a segment's graph, rewritten so that junk past the true sizes does no harm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import sympy
import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.compiler.passes.padding import rules
from torch2xla.compiler.passes.padding.draft import Draft, Value
from torch2xla.compiler.passes.padding.layouts import Dim, Layout
from torch2xla.compiler.passes.padding.site import RULES, NoRule, Site
from torch2xla.graph.editing import add_write
from torch2xla.graph.facts import facts, note
from torch2xla.graph.ops import (
    as_result,
    is_getitem,
    is_write,
    op_name,
    outputs,
    placeholders,
    with_roles,
)
from torch2xla.graph.spec import ScalarSpec, Size, TensorSpec, dense_strides, spec_of, tensor_specs
from torch2xla.graph.symbols import Sizes, free_symbols, symbols_of


class Converters(Protocol):
    def run_time_arguments(self, node: fx.Node) -> tuple[str, ...]:
        """The numeric arguments that can change without a new program."""

    def may_reach_the_user(self, node: fx.Node) -> bool:
        """Whether a converter of the user's might get the node's operands."""


@dataclass(frozen=True)
class Port:
    """An input or a result that is padded on its way in, or cut on its way out."""

    true: TensorSpec
    padded: TensorSpec
    layout: Layout


@dataclass(frozen=True)
class Padded:
    """Of a graph that takes the segment's inputs, with buckets for `symbols`, then `numbers`."""

    symbols: frozenset[sympy.Symbol]
    numbers: list[ScalarSpec]
    # By position, for those that need one.
    inputs: dict[int, Port]
    results: dict[int, Port]
    claims: set[tuple[Size, Size]]
    factors: set[Size]

    def is_valid(self, sizes: Sizes) -> bool:
        """Whether the graph's own arithmetic works at these sizes, true or of a bucket."""
        try:
            return all(sizes(a) == sizes(b) for a, b in self.claims) and all(
                sizes(factor) > 0 for factor in self.factors
            )
        except ArithmeticError:
            return False

    def covers(self, bucket: Sizes, true: Sizes) -> bool:
        return all(true(factor) <= bucket(factor) for factor in self.factors)


def pad(
    graph: fx.Graph, symbols: Sequence[sympy.Symbol], example: Sizes, converters: Converters
) -> tuple[tuple[fx.Graph, Padded] | None, list[fx.Node]]:
    """The padded graph, unless no symbol can be padded, and the nodes that kept some exact."""
    known, padded = set(symbols), frozenset(symbols)
    obstacles: list[fx.Node] = []
    while padded:
        attempt = _Attempt(graph, known, Draft(padded, example), converters)
        try:
            padded_graph, result = attempt.run()
            if result.inputs and attempt.splits:
                # Once more, with inputs that arrive in the layouts that the graph's views make.
                attempt = _Attempt(graph, known, Draft(padded, example), converters, attempt.splits)
                padded_graph, result = attempt.run()
            return (padded_graph, result), obstacles
        except NoRule as error:
            obstacles.append(node := attempt.node)
            padded -= (error.symbols & padded) or _symbols_seen_by(node)
    return None, obstacles


def _symbols_seen_by(node: fx.Node) -> set[sympy.Symbol]:
    specs = tuple(spec_of(n) for n in (node, *node.all_input_nodes))
    if "as_strided" in op_name(node.target):
        return symbols_of(specs) | free_symbols(spec.offset for spec in tensor_specs(specs))
    shapes = free_symbols(size for spec in tensor_specs(specs) for size in spec.shape)
    return shapes | symbols_of(tuple(spec for spec in specs if isinstance(spec, ScalarSpec)))


class _Attempt:
    node: fx.Node

    def __init__(
        self,
        graph: fx.Graph,
        known: set[sympy.Symbol],
        draft: Draft,
        converters: Converters,
        preferred: dict[Size, Dim] | None = None,
    ) -> None:
        self._graph, self._known, self._draft, self._converters = graph, known, draft, converters
        self._preferred = preferred or {}
        self._copies: dict[fx.Node, Any] = {}
        self._inputs: dict[int, Port] = {}
        # How the graph's views split the sizes that are also its inputs'.
        self.splits: dict[Size, Dim] = {}

    def run(self) -> tuple[fx.Graph, Padded]:
        draft, copies = self._draft, self._copies
        writes = []
        for position, node in enumerate(placeholders(self._graph), -len(self._known)):
            copies[node] = self._input(node, position)
        for node in self._graph.nodes:
            self.node, draft.origin = node, facts(node).origin
            if is_write(node):
                target, value = (Value(draft, copies[n]) for n in node.args[:2])  # type: ignore[index]
                writes.append((target.node, value.relay(dict(enumerate(target.layout))).node))
            elif is_getitem(node) and isinstance(parts := copies[node.all_input_nodes[0]], list):
                copies[node] = parts[node.args[1]]  # type: ignore[call-overload]
            elif node.op not in ("placeholder", "output"):
                copies[node] = self._call(node)
        results = [self._result(node) for node in outputs(self._graph)]
        for write in writes:
            add_write(*write)
        draft.graph.output(tuple(node for node, _ in results))
        sizes = {size for port in self._inputs.values() for size in port.true.shape}
        for node, layout in draft.layouts.items():
            pairs = zip(spec_of(node).shape, layout, strict=True)
            self.splits |= {size: dim for size, dim in pairs if len(dim) > 1 and size in sizes}
        return with_roles(draft.graph), Padded(
            draft.symbols,
            list(draft.true_numbers),
            self._inputs,
            {i: port for i, (_, port) in enumerate(results) if port is not None},
            draft.claims,
            draft.factors,
        )

    def _dense(self, spec: TensorSpec) -> TensorSpec:
        order = self._draft.example.of(spec).dim_order
        return replace(spec, stride=dense_strides(spec.shape, order), offset=0)

    def _input(self, node: fx.Node, position: int) -> fx.Node:
        draft, spec = self._draft, spec_of(node)
        copy = draft.graph.node_copy(node)
        if isinstance(spec, TensorSpec) and any(map(draft.is_padded, (*spec.shape, *spec.stride))):
            note(copy, spec=self._dense(spec))
            if any(map(draft.is_padded, spec.shape)):
                layout = tuple(self._preferred.get(size, (size,)) for size in spec.shape)
                self._inputs[position] = Port(
                    spec, spec_of(copy), draft.record(copy, layout).layout
                )
        return copy

    def _result(self, node: fx.Node) -> tuple[fx.Node, Port | None]:
        draft, spec, value = self._draft, spec_of(node), Value(self._draft, self._copies[node])
        is_cut = any(map(draft.is_padded, (*spec.shape, *spec.stride, spec.offset)))
        given = self._dense(spec) if is_cut else spec
        result = note(draft.graph.call_function(as_result, (value.node,)), node, spec=given)
        return result, Port(spec, given, value.layout) if is_cut else None

    def _call(self, node: fx.Node) -> Any:
        draft, spec = self._draft, spec_of(node)
        is_free = node.op == "get_attr" or is_getitem(node) or isinstance(spec, ScalarSpec)
        if is_free or draft.symbols.isdisjoint(_symbols_seen_by(node)):
            return draft.graph.node_copy(node, self._copies.__getitem__)
        if (apply := _rule_for(node.target)) is None or self._converters.may_reach_the_user(node):
            raise NoRule
        site = Site(draft, node, self._copies.__getitem__, self._known)
        for name in site.args.keys() & self._converters.run_time_arguments(node):
            site.true(name)
        is_empty = isinstance(spec, TensorSpec) and 0 in spec.shape
        result = site.call_for_nothing() if is_empty else apply(site)
        if overlooked := site.overlooked():
            raise NoRule(*overlooked)
        return result.node if isinstance(result, Value) else [x.node for x in result]


def _rule_for(op: Any) -> Callable[[Site], Any] | None:
    if not isinstance(op, _torch.OpOverload):
        return None
    name = op_name(op)
    found = RULES.get(name) or RULES.get(name.rpartition(".")[0])
    is_pointwise = torch.Tag.pointwise in op.tags and _torch.is_fixed_op(op)
    return found or (rules.pointwise.pointwise if is_pointwise else None)
