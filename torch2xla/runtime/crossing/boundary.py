"""Edits a graph so that its values leave a device only when PyTorch or the user needs them."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.graph.ops import is_getitem, outputs, view_root
from torch2xla.graph.spec import TensorSpec, dense_strides, spec_of
from torch2xla.graph.symbols import layout_symbols
from torch2xla.runtime.segment import SegmentRunner
from torch2xla.runtime.weights import residence


def with_saved_views_made(graph: fx.Graph) -> fx.Graph:
    """A copy that computes each view saved for the backward pass, which torch could not build."""
    first_saved = graph.output_node().meta.get("first_saved")
    if first_saved is None:
        return graph
    result, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    for node in graph.nodes:
        if node.op != "output":
            copies[node] = result.node_copy(node, copies.__getitem__)
    values = list(fx.node.map_arg(tuple(outputs(graph)), copies.__getitem__))
    for i, node in enumerate(values[first_saved:], first_saved):
        spec = spec_of(node) if isinstance(node, fx.Node) else None
        if not isinstance(spec, TensorSpec) or view_root(node) is node:
            continue
        if view_root(node).op == "call_function" and 0 not in spec.stride:
            values[i] = result.call_function(torch.ops.aten.clone.default, (node,))
            values[i].meta = {**node.meta, "spec": _without_gaps(spec)}
    result.output(tuple(values)).meta.update(graph.output_node().meta)
    return result


def _without_gaps(spec: TensorSpec) -> TensorSpec:
    # Symbolic strides have no order yet. A view with gaps is then fetched, and sent again.
    is_symbolic = layout_symbols(spec)
    stride = spec.stride if is_symbolic else dense_strides(spec.shape, spec.dim_order)
    return replace(spec, stride=stride, offset=0)


def fetch_only_for_torch(outer: fx.Graph) -> None:
    """In a partitioned graph, keeps each segment's results on the device until they are read."""
    first_saved = outer.output_node().meta.get("first_saved")
    returned = [node for node in outputs(outer)[:first_saved] if isinstance(node, fx.Node)]
    for_user = set(map(view_root, returned))
    for node in list(outer.nodes):
        if isinstance(node.target, SegmentRunner):
            results = (user for user in node.users if is_getitem(user) and user not in for_user)
            node.target.kept_results = {user.args[1] for user in results}
        elif node.op == "output" or _reads_values(node):
            inputs = [n for n in returned if view_root(n).op == "placeholder"]
            with outer.inserting_before(node):
                read = inputs if node.op == "output" else node.all_input_nodes
                outer.call_function(residence.fetch, tuple(read))


def _reads_values(node: fx.Node) -> bool:
    is_op = isinstance(node.target, (_torch.OpOverload, _torch.HigherOrderOperator))
    return is_op and not _torch.is_view(node.target)
