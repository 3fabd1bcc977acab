"""Splits a captured graph into XLA segments and the PyTorch steps between them.

Work is dealt into stages: even ones run on XLA, odd ones in PyTorch, and each node takes the
earliest stage of its kind that its inputs allow. Views and numbers belong to no stage. They are
rebuilt wherever they are needed, so a returned view really is a view of its base, and a
transposed weight is never copied.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import sympy
import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.errors import UnsupportedError, explain
from torch2xla.graph.editing import add_input
from torch2xla.graph.facts import Origin, note
from torch2xla.graph.ops import (
    arguments,
    is_getitem,
    is_write,
    op_name,
    origin_of,
    view_root,
    viewed,
    where,
    with_roles,
)
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of, tensor_specs
from torch2xla.graph.symbols import Formula, free_symbols, layout_symbols, readings, symbols_of

aten = torch.ops.aten

# Checks on sizes, which cost nothing and are no loss to XLA.
_SIZE_ASSERTIONS = ("aten._assert_scalar", "aten.sym_constrain_range")


class Support(Protocol):
    def why_not(self, node: fx.Node, data_dependent: bool) -> str | None:
        """Why the node must run in PyTorch, or None."""

    def run_time_arguments(self, node: fx.Node) -> tuple[str, ...]:
        """The numeric arguments that can change without a new program."""


@dataclass
class Segment:
    """A captured graph that XLA can take whole.

    Its inputs are the values of `symbols`, which select a program, then its state, and then the
    other tensors and the run-time numbers.
    """

    graph: fx.Graph
    symbols: list[sympy.Symbol]
    # Whether it does all of the graph's work and all of its writes.
    is_whole: bool = False


@dataclass
class Partition:
    # Takes the original inputs. Each segment is a call of `run_segment`, in the same order.
    graph: fx.Graph = field(default_factory=fx.Graph)
    segments: list[Segment] = field(default_factory=list)
    fallbacks: list[tuple[Origin, str]] = field(default_factory=list)


def partition(graph: fx.Graph, support: Support) -> Partition:
    return _Splitter(graph, support).split()


def run_segment(*inputs: Any) -> Any:
    """Marks the place of a segment, for the runtime to fill."""


class _Splitter:
    def __init__(self, graph: fx.Graph, support: Support) -> None:
        self.graph, self.support = graph, support
        self.result = Partition()
        self.stage: dict[fx.Node, int] = {}
        # Views, numbers and constants, with the stage after which they can be built.
        self.floating: dict[fx.Node, int] = {}
        self.definitions: dict[sympy.Symbol, tuple[fx.Node, Any, tuple[int, ...]]] = {}
        self.mutations: list[fx.Node] = []
        self.outer: dict[Any, Any] = {}

    def split(self) -> Partition:
        for node in self.graph.nodes:
            self._place(node)
        stages = defaultdict(list)
        for node, stage in self.stage.items():
            stages[stage].append(node)
        writes = self._writes_in_last_segment(max(stages, default=-1))
        for stage in sorted(stages):
            if stage % 2:
                for node in stages[stage]:
                    self.outer[node] = self.result.graph.node_copy(node, self._in_torch)
            else:
                self._emit_segment(stages[stage], writes if stage == max(stages) else [])
        for node in [*self.mutations, self.graph.output_node()]:
            if node not in writes:
                self.outer[node] = self.result.graph.node_copy(node, self._in_torch)
        return self.result

    def _place(self, node: fx.Node) -> None:
        spec = spec_of(node)
        if node.op == "output":
            return
        if _torch.is_mutable(node.target):
            self.mutations.append(node)
            return
        symbols = symbols_of(spec)
        data_dependent = not symbols <= self.definitions.keys()
        is_number = isinstance(spec, (ScalarSpec, int, float))
        sources = [self.definitions[s][0] for s in symbols if s in self.definitions]
        if data_dependent or not is_number:
            sources += node.all_input_nodes
        ready = max((self.stage.get(s, self.floating.get(s, -1)) for s in sources), default=-1)

        if node.op == "placeholder":
            self.stage[node] = -1
        elif node.op == "get_attr" or (is_number and not data_dependent):
            self.floating[node] = ready
        elif is_getitem(node):
            parent = node.all_input_nodes[0]
            group = self.stage if parent in self.stage else self.floating
            group[node] = group[parent]
        elif op_name(node.target).startswith(_SIZE_ASSERTIONS) or (data_dependent and viewed(node)):
            self.stage[node] = ready | 1
        elif reason := self.support.why_not(node, data_dependent):
            self.stage[node] = ready | 1
            self.result.fallbacks.append((origin_of(node), reason))
        elif viewed(node):
            self.floating[node] = ready
        else:
            self.stage[node] = ready + ready % 2

        if self.stage.get(node, 0) % 2:
            for symbol, read, args in readings(spec):
                self.definitions.setdefault(symbol, (node, read, args))

    def _writes_in_last_segment(self, last: int) -> list[fx.Node]:
        """State is written last, so an error anywhere commits nothing."""
        if last % 2 or any(node.target is not aten.copy_.default for node in self.mutations):
            return []
        return [
            node
            for node in self.mutations
            for target, value in [map(spec_of, node.args[:2])]  # type: ignore[arg-type]
            if is_write(node)
            and isinstance(value, TensorSpec)
            and (target.shape, target.dtype) == (value.shape, value.dtype)
            and self.stage.get(view_root(node.args[1])) == last  # type: ignore[arg-type]
        ]

    def _in_torch(self, node: fx.Node) -> Any:
        """The node's value in the outer graph."""
        if node not in self.outer:
            spec = spec_of(node)
            if isinstance(spec, ScalarSpec):
                self.outer[node] = _formula(self.result.graph, spec, self._symbol_in_torch)
            elif isinstance(spec, (int, float)):
                self.outer[node] = spec
            else:
                self.outer[node] = self.result.graph.node_copy(node, self._in_torch)
        return self.outer[node]

    def _symbol_in_torch(self, symbol: sympy.Symbol) -> fx.Node:
        if symbol not in self.outer:
            if symbol not in self.definitions:
                cause = f"The size {symbol} cannot be read from this graph's inputs."
                remedy = "Compile with dynamic=False."
                raise UnsupportedError(explain(cause, where(self.graph.output_node()), remedy))
            node, read, args = self.definitions[symbol]
            source = self.outer[node]
            self.outer[symbol] = self.result.graph.call_function(
                _read, (read.__name__, source, *args)
            )
        return self.outer[symbol]

    def _emit_segment(self, nodes: list[fx.Node], writes: list[fx.Node]) -> None:
        members = set(nodes)
        new_values: list[Any] = [write.args[1] for write in writes]
        body = self._with_views([*nodes, *new_values], members)
        symbols = self._static_symbols(body)
        exported = [node for node in nodes if self._is_needed_outside(node, members, set(writes))]

        graph = fx.Graph()
        symbol_inputs = {s: add_input(graph, str(s), spec=ScalarSpec(int, s)) for s in symbols}
        inputs: list[fx.Node] = []
        copies: dict[fx.Node, Any] = {}

        def inside(node: fx.Node) -> Any:
            if node not in copies:
                spec = spec_of(node)
                if isinstance(spec, (int, float)):
                    copies[node] = spec
                elif isinstance(spec, ScalarSpec) and symbols_of(spec) <= symbol_inputs.keys():
                    copies[node] = _formula(graph, spec, symbol_inputs.__getitem__)
                else:
                    inputs.append(node)
                    copies[node] = add_input(graph, node.name, like=node)
            return copies[node]

        for write in writes:
            inside(write.all_input_nodes[0])
        for node in [*body, *writes]:
            copies[node] = graph.node_copy(node, inside)
        graph.output(tuple(map(inside, exported)))

        is_whole = max(self.stage.values()) == 0 and len(writes) == len(self.mutations)
        segment = Segment(with_roles(graph), symbols, is_whole)
        self.result.segments.append(segment)
        args = (*map(self._symbol_in_torch, symbols), *map(self._in_torch, inputs))
        call = self.result.graph.call_function(run_segment, args)
        for index, node in enumerate(exported):
            self.outer[node] = self.result.graph.call_function(operator.getitem, (call, index))

    def _with_views(self, nodes: list[fx.Node], members: set[fx.Node]) -> list[fx.Node]:
        """The members, and the views and constants that `nodes` read, in the graph's order."""
        found, pending = set(), list(nodes)
        while pending:
            node = pending.pop()
            is_number = isinstance(spec_of(node), (ScalarSpec, int, float))
            if node not in found and (node in members or (node in self.floating and not is_number)):
                found.add(node)
                pending += node.all_input_nodes
        return [node for node in self.graph.nodes if node in found]

    def _is_needed_outside(
        self, node: fx.Node, members: set[fx.Node], writes: set[fx.Node]
    ) -> bool:
        if isinstance(spec_of(node), tuple):
            return False
        pending = list(node.users)
        while pending:
            user = pending.pop()
            if user not in self.floating:
                if user not in members and user not in writes:
                    return True
            elif viewed(user):
                pending += user.users
        return False

    def _static_symbols(self, body: list[fx.Node]) -> list[sympy.Symbol]:
        """The symbols that a program must be compiled for. Other numbers are passed at run time."""
        symbols: set[sympy.Symbol] = set()
        for node in body:
            specs = [spec_of(n) for n in (node, *node.all_input_nodes)]
            symbols |= layout_symbols(specs)
            if "as_strided" in op_name(node.target):
                symbols |= free_symbols(spec.offset for spec in tensor_specs(specs))
            numbers = {n for n in node.all_input_nodes if isinstance(spec_of(n), ScalarSpec)}
            if numbers and isinstance(node.target, _torch.OpOverload):
                dynamic = self.support.run_time_arguments(node)
                fixed = [value for name, value in arguments(node).items() if name not in dynamic]
                numbers = set()
                fx.node.map_arg(fixed, numbers.add)
            symbols |= symbols_of(tuple(map(spec_of, numbers)))
        return sorted(symbols, key=str)


def _read(how: str, value: Any, *args: int) -> Any:
    return getattr(value, how)(*args) if isinstance(value, torch.Tensor) else value + 0


def _formula(graph: fx.Graph, spec: ScalarSpec, symbol: Callable[..., fx.Node]) -> fx.Node:
    if isinstance(spec.expr, sympy.Symbol):
        return symbol(spec.expr)
    formula = Formula(spec)
    return note(graph.call_function(formula, tuple(map(symbol, formula.symbols))), spec=spec)
