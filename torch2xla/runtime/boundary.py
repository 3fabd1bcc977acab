"""Edits a graph so that its values leave a device only when PyTorch or the user needs them."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.graph.facts import facts, note
from torch2xla.graph.ops import is_getitem, outputs, view_root
from torch2xla.graph.spec import TensorSpec, dense_strides, spec_of
from torch2xla.graph.symbols import layout_symbols
from torch2xla.runtime import weights
from torch2xla.runtime.segment import SegmentRunner


def with_saved_views_made(graph: fx.Graph) -> fx.Graph:
    """A copy that computes each view saved for the backward pass, which torch could not build."""
    first_saved = facts(graph.output_node()).first_saved
    if first_saved is None:
        return graph
    result, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    result.graph_copy(graph, copies)
    values = list(fx.node.map_arg(tuple(outputs(graph)), copies.__getitem__))
    for i, node in enumerate(values[first_saved:], first_saved):
        spec = spec_of(node) if isinstance(node, fx.Node) else None
        if not isinstance(spec, TensorSpec) or view_root(node) is node:
            continue
        if view_root(node).op == "call_function" and 0 not in spec.stride:
            values[i] = result.call_function(torch.ops.aten.clone.default, (node,))
            note(values[i], node, spec=_without_gaps(spec))
    note(result.output(tuple(values)), graph.output_node())
    return result


def _without_gaps(spec: TensorSpec) -> TensorSpec:
    # Symbolic strides have no order yet. A view with gaps is then fetched, and sent again.
    is_symbolic = layout_symbols(spec)
    stride = spec.stride if is_symbolic else dense_strides(spec.shape, spec.dim_order)
    return replace(spec, stride=stride, offset=0)


def for_the_user(outer: fx.Graph) -> list[fx.Node]:
    """What a partitioned graph returns, less what it only saves for the backward pass."""
    first_saved = facts(outer.output_node()).first_saved
    return [node for node in outputs(outer)[:first_saved] if isinstance(node, fx.Node)]


def note_public_results(outer: fx.Graph) -> None:
    """Tells each segment which of its results the user gets, or gets a view of."""
    for root in map(view_root, for_the_user(outer)):
        if is_getitem(root) and isinstance(runner := root.all_input_nodes[0].target, SegmentRunner):
            runner.public_results.add(root.args[1])  # type: ignore[arg-type]


def fetch_only_for_torch(outer: fx.Graph) -> None:
    """Lets a partitioned graph's other values stay on the device until PyTorch reads them."""
    returned = for_the_user(outer)
    for node in list(outer.nodes):
        if node.op == "output" or _reads_values(node):
            inputs = [n for n in returned if view_root(n).op == "placeholder"]
            with outer.inserting_before(node):
                read = inputs if node.op == "output" else node.all_input_nodes
                outer.call_function(weights.fetch, tuple(read))


def _reads_values(node: fx.Node) -> bool:
    is_op = isinstance(node.target, (_torch.OpOverload, _torch.HigherOrderOperator))
    return is_op and not _torch.is_view(node.target)
