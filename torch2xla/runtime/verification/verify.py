"""verify=True: runs PyTorch beside XLA, and raises at the first op whose result differs.

Each op runs on XLA by itself, on the inputs that PyTorch gave it, so roundings do not add up and
random draws do not matter. The whole program is then compared too, for faults between ops.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import pytree
from torch2xla._support.bounded import BoundedTable
from torch2xla.compiler.lowering.support import why_unsupported
from torch2xla.compiler.targets.discovery import home_device
from torch2xla.compiler.targets.placement import target_for
from torch2xla.converters import TABLE
from torch2xla.errors import Error, explain
from torch2xla.graph.facts import Role, facts, note
from torch2xla.graph.ops import (
    as_result,
    draws_numbers,
    inputs_with,
    is_getitem,
    op_name,
    outputs,
    placeholders,
    where,
    with_roles,
)
from torch2xla.graph.spec import TensorSpec, describe, map_specs, spec_of, tensor_specs
from torch2xla.options import Options
from torch2xla.runtime.compiled_graph import CompiledGraph
from torch2xla.runtime.verification import comparison, reproduction
from torch2xla.runtime.verification.comparison import same_random_state

# For ops with several right answers, the results that have only one.
_UNIQUE_RESULTS = {
    "aten._linalg_eigh": (0,),
    "aten._linalg_svd": (1,),
    "aten.kthvalue": (0,),
    "aten.linalg_eig": (),
    "aten.linalg_eigvals": (),
    "aten.linalg_qr": (),
    "aten.median": (0,),
    "aten.mode": (0,),
    "aten.nanmedian": (0,),
    "aten.sort": (0,),
    "aten.topk": (0,),
}
_UNINITIALISED = ("aten.empty", "aten.new_empty")

_single_ops: BoundedTable[str, CompiledGraph | None] = BoundedTable(1024)


class VerificationError(Error):
    """XLA's result is not PyTorch's."""

    op: str | None = None
    module: str = ""
    largest_error: float = float("nan")
    script: str | None = None


class VerifiedGraph:
    """Called as a CompiledGraph is, and gives that graph's own results and writes."""

    def __init__(self, compiled: CompiledGraph) -> None:
        self.graph, self.options, self.compiled = compiled.graph, compiled.options, compiled
        self._written = inputs_with(self.graph, Role.STATE)
        is_ambiguous = any(map(_is_ambiguous, self.graph.nodes))
        self._has_one_answer = not compiled.contract.repeats and not is_ambiguous

    def __call__(self, inputs: list[Any]) -> Any:
        if _torch.observing_mode_active():
            return self.compiled(inputs)
        live = list(inputs)
        with _torch.neutral_dispatch(), same_random_state():
            before = [x.clone() if i in self._written else x for i, x in enumerate(live)]
            expected = _run_in_torch(self.graph, before, self._check_op)
        results = self.compiled(inputs)
        if self._has_one_answer:
            with _torch.neutral_dispatch(), same_random_state():
                self._check_whole(before, live, pytree.tree_leaves(results), expected)
        return results

    def _check_op(self, node: fx.Node, values: dict[fx.Node, Any], result: Any) -> Any:
        compared = _compared_results(node, result)
        if not compared:
            return result
        tensors = [values[n] for n in node.all_input_nodes if isinstance(values[n], Tensor)]
        if (compiled := self._single_op(node, values, result)) is None:
            return result
        actual = compiled(list(tensors))
        expected = _as_tuple(result)

        @cache
        def disturbed(seed: int) -> Any:
            inputs = {source: values[source] for source in node.all_input_nodes}
            generator = torch.Generator().manual_seed(seed)
            return _as_tuple(_call(node, comparison.rounded_otherwise(inputs, generator)))

        pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        for i in compared:
            difference = comparison.op_difference(
                actual[i], expected[i], partial(_item, disturbed, i), pointwise
            )
            if difference is not None:
                script = reproduction.for_op(node, values, result, i, compiled.graph, tensors)
                raise _mismatch(node, op_name(node.target), difference, script)
        return result

    def _single_op(self, node: fx.Node, values: Any, result: Any) -> CompiledGraph | None:
        """The op alone on XLA, or None if it runs in PyTorch anyway."""
        graph, op = _alone(node, values, result)
        call = fx.node.map_arg((op.args, op.kwargs), lambda n: id(facts(n).constant))
        specs = [spec_of(n) for n in graph.nodes]
        xla_options, wiring = self.options.xla_options, [n.name for n in op.all_input_nodes]
        key = repr((op.target, call, str(op.args), wiring, specs, xla_options, TABLE.generation))

        def make() -> CompiledGraph | None:
            if why_unsupported(op, {}, target_for(home_device(tensor_specs(specs)))):
                return None
            return CompiledGraph(graph, Options(cache_dir=False, xla_options=xla_options))

        return make() if graph.find_nodes(op="get_attr") else _single_ops.obtain(key, make)

    def _check_whole(
        self, before: list[Any], live: list[Any], results: list[Any], expected: list[Any]
    ) -> None:
        @cache
        def disturbed(seed: int) -> list[Any]:
            generator = torch.Generator().manual_seed(seed)
            return _run_in_torch(self.graph, before, partial(_disturb, generator))

        actual = [*results, *(live[i] for i in self._written)]
        for i, (node, got, wanted) in enumerate(
            zip(_ends(self.graph), actual, expected, strict=True)
        ):
            if not isinstance(wanted, Tensor) or wanted.layout != torch.strided:
                continue
            difference = comparison.graph_difference(got, wanted, partial(_item, disturbed, i))
            if difference is not None:
                for position in self._written:
                    live[position].data.copy_(before[position])
                script = reproduction.for_graph(self.graph, before)
                raise _mismatch(node, None, difference, script)


def _item(results: Callable[[int], Sequence[Any]], index: int, seed: int) -> Any:
    return results(seed)[index]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def _call(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    result = node.target(*args, **kwargs)  # type: ignore[operator]
    return result.zero_() if op_name(node.target).startswith(_UNINITIALISED) else result


def _disturb(generator: torch.Generator, node: fx.Node, values: Any, result: Any) -> Any:
    return (
        result if _torch.is_view(node.target) else comparison.rounded_otherwise(result, generator)
    )


def _ends(graph: fx.Graph) -> list[Any]:
    """What the graph returns, then the new value of each input that it writes."""
    inputs = placeholders(graph)
    copies = {n.args[0]: n.args[1] for n in graph.find_nodes(op="call_function", target=_COPY)}
    return [*outputs(graph), *(copies.get(inputs[i]) for i in inputs_with(graph, Role.STATE))]


_COPY = torch.ops.aten.copy_.default


def _run_in_torch(graph: fx.Graph, inputs: Sequence[Any], after_op: Any) -> list[Any]:
    """The values of the graph's ends. It writes to no input."""
    values = dict(zip(placeholders(graph), inputs, strict=True))
    ends = _ends(graph)
    last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
    for node in graph.nodes:
        if node.op == "get_attr":
            values[node] = facts(node).constant
        elif node.op == "call_function" and not _torch.is_mutable(node.target):
            result = _call(node, values)
            values[node] = result if is_getitem(node) else after_op(node, values, result)
            for source in node.all_input_nodes:
                if last_use[source] is node:
                    del values[source]
    return [values[end] if isinstance(end, fx.Node) else end for end in ends]


def _unique_results(node: fx.Node) -> tuple[int, ...] | None:
    if node.op != "call_function" or node.kwargs.get("stable"):
        return None
    if op_name(node.target) == "aten.topk.default" and node.args[4:] == (False,):
        return ()  # unsorted
    return _UNIQUE_RESULTS.get(op_name(node.target).rpartition(".")[0])


def _is_ambiguous(node: fx.Node) -> bool:
    return draws_numbers(node) or _unique_results(node) is not None


def _compared_results(node: fx.Node, result: Any) -> list[int]:
    if any(map(draws_numbers, (node, *(n for n in node.all_input_nodes if n.op == "get_attr")))):
        return []
    used = {user.args[1] if is_getitem(user) else 0 for user in node.users}
    unique = _unique_results(node)
    return [
        i
        for i, value in enumerate(_as_tuple(result))
        if isinstance(value, Tensor) and i in used and (unique is None or i in unique)
    ]


def _alone(node: fx.Node, values: dict[fx.Node, Any], result: Any) -> tuple[fx.Graph, fx.Node]:
    """A graph of this op alone at these sizes, which takes its tensors and gives a tuple."""
    graph = fx.Graph()

    def declare(index: int, source: fx.Node) -> Any:
        if isinstance(values[source], Tensor):
            return note(graph.placeholder(f"x{index}"), spec=describe(values[source]))
        return graph.node_copy(source) if source.op == "get_attr" else values[source]

    sources = {source: declare(i, source) for i, source in enumerate(node.all_input_nodes)}
    # The traced specs say which results exist, where a kernel may return more than was asked for.
    pairs = zip(_as_tuple(result), _as_tuple(spec_of(node)), strict=True)
    specs = tuple(None if traced is None else describe(value) for value, traced in pairs)
    if not _torch.is_view(node.target):
        specs = map_specs(lambda spec: spec.reshaped(spec.shape), specs)
    is_tuple = isinstance(result, (tuple, list))
    op = note(graph.node_copy(node, sources.__getitem__), spec=specs if is_tuple else specs[0])
    ends: list[fx.Node | None] = []
    for i, spec in enumerate(specs):
        end = note(graph.call_function(operator.getitem, (op, i)), spec=spec) if is_tuple else op
        if isinstance(spec, TensorSpec):
            # A view that is returned as it is would never reach its converter.
            ends.append(
                note(graph.call_function(as_result, (end,)), spec=spec.reshaped(spec.shape))
            )
        else:
            ends.append(None)
    graph.output(tuple(ends))
    return with_roles(graph), op


def _mismatch(
    node: fx.Node, op: str | None, difference: comparison.Difference, script: str | None
) -> VerificationError:
    module = facts(node).origin.module_path
    subject = f"{op_name(node.target)}{f' in {module}' if module else ''}"
    if op is None:
        cause = (
            f"Each op is right by itself, but in the whole program the result of {subject} is not."
        )
    else:
        cause = f"{subject} gives another result on XLA than in PyTorch."
    remedy = "Please report this. To go on, wrap that line in torch.compiler.disable."
    if op in TABLE.custom:
        remedy = "Correct the function given to register_converter."
    remedy = f"To reproduce it: python {script}\n{remedy}" if script else remedy
    error = VerificationError(explain(f"{cause}\n{difference}", where(node), remedy))
    error.op, error.module, error.script = op, module, script
    error.largest_error = difference.largest
    return error
