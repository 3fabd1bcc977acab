"""Replaces a node of a specialised graph by the ops of its decomposition."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from torch2xla._compat import _torch
from torch2xla._support.bounded import BoundedTable
from torch2xla.compiler.passes.decompositions import find_decomposition
from torch2xla.graph.capture import capture
from torch2xla.graph.facts import facts, note
from torch2xla.graph.ops import is_getitem, placeholders, replace_with
from torch2xla.graph.spec import TensorSpec, spec_of

_traces: BoundedTable[str, fx.Graph | None] = BoundedTable(2048)


def decompose(node: fx.Node) -> list[fx.Node] | None:
    """Inlines the decomposition and returns the new nodes, or None if there is none to trace."""
    sources = node.all_input_nodes
    specs = [spec_of(source) for source in sources]
    function = find_decomposition(node.target)
    if function is None or not all(isinstance(spec, TensorSpec) for spec in specs):
        return None
    # Only values matter, so inputs are traced contiguous and layers can share a trace.
    specs = [spec.reshaped(spec.shape) for spec in specs]
    call = fx.node.map_arg((node.args, node.kwargs), lambda source: f"%{sources.index(source)}")
    key = repr((node.target, call, specs, torch.get_default_dtype()))
    trace = _traces.obtain(key, lambda: _trace(function, node, specs))
    return None if trace is None else _inline(trace, node)


def _trace(function: Callable[..., Any], node: fx.Node, specs: list[Any]) -> fx.Graph | None:
    def call(*tensors: torch.Tensor) -> Any:
        values = dict(zip(node.all_input_nodes, tensors, strict=True))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        result = function(*map(_plain, args), **{k: _plain(v) for k, v in kwargs.items()})
        if result is NotImplemented:
            raise NotImplementedError
        return tuple(result) if isinstance(result, (tuple, list)) else result

    try:
        with _torch.neutral_dispatch():
            with _torch.FakeTensorMode(allow_non_fake_inputs=True):
                tensors = [spec.empty() for spec in specs]
            trace = make_fx(call, tracing_mode="fake")(*tensors)
            if any(_torch.is_mutable(step.target) for step in trace.graph.nodes):
                trace = make_fx(torch.func.functionalize(trace), tracing_mode="fake")(*tensors)
    except Exception:
        # A decomposition declines by raising: on data-dependent control flow, for one.
        return None
    trace.graph.eliminate_dead_code()
    return capture(trace)


def _plain(argument: Any) -> Any:
    """FX's lists are immutable, and some decompositions edit theirs."""
    return list(argument) if isinstance(argument, list) else argument


def _reads_by_strides(node: fx.Node) -> bool:
    return any("as_strided" in str(user.target) for user in node.users)


def _inline(trace: fx.Graph, node: fx.Node) -> list[fx.Node]:
    graph = node.graph
    copies = dict(zip(placeholders(trace), node.all_input_nodes, strict=True))
    inputs = set(copies)
    with graph.inserting_before(node):
        for traced, source in copies.items():
            if _reads_by_strides(traced):
                # The trace's strides are those of a contiguous input, so it has to be given one.
                copies[traced] = graph.call_function(torch.ops.aten.clone.default, (source,))
                note(copies[traced], spec=spec_of(traced), origin=facts(node).origin)
        result: Any = graph.graph_copy(trace, copies)
    added = [copy for original, copy in copies.items() if original not in inputs]
    for copy in added:
        note(copy, origin=facts(node).origin)
    if isinstance(spec_of(node), TensorSpec):
        return [*added, replace_with(node, result[0] if isinstance(result, tuple) else result)]
    added += [
        replace_with(user, result[user.args[1]]) for user in [*node.users] if is_getitem(user)
    ]
    graph.erase_node(node)
    return added
