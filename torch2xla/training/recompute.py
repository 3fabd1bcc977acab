"""Activation checkpointing inside one program: the backward pass works its activations out again.

torch only tags the nodes of a checkpointed region, and leaves the rest to the partitioner that
splits forward from backward. A step is never split, so the nodes are copied here.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils.checkpoint import CheckpointPolicy

from torch2xla._compat._torch import pytree
from torch2xla.graph.ops import is_getitem, outputs
from torch2xla.graph.spec import describe
from torch2xla.tracing.checkpointing import save_random_draws

aten = torch.ops.aten

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def recompute_activations(joint: fx.GraphModule, gradient_count: int) -> None:
    """Edits a traced graph whose last results are gradients. Needs its fake mode."""
    nodes = list(joint.graph.nodes)
    if not any(node.meta.get("recompute") in _RECOMPUTED for node in nodes):
        return
    save_random_draws(joint)
    nodes, results = list(joint.graph.nodes), outputs(joint.graph)
    of_forward = set(results[: len(results) - gradient_count])
    end = 1 + max(i for i, node in enumerate(nodes) if node in of_forward)
    forward = set(nodes[:end])
    dropped = {node for node in forward - of_forward if _may_drop(node, forward)}

    regions: dict[Any, _Region] = {}
    # The nodes that depend on the backward pass's seed, and the latest tensor among them.
    gradients: set[fx.Node] = set()
    latest = None
    # The weights' gradients since a region last began. Until they are done, its activations live.
    finished: list[fx.Node] = []
    of_weights = set(results[len(results) - gradient_count :])
    for node in nodes[end:-1]:
        if not _tensors(node):
            continue  # a size, which needs no values
        for source in node.all_input_nodes:
            if source in dropped and latest is not None:
                key = source.meta.get("ac_graph_id")
                with joint.graph.inserting_before(node):
                    if key not in regions:
                        regions[key], finished = _Region(dropped, [latest, *finished]), []
                    node.replace_input_with(source, regions[key].copy_of(source))
        if not gradients or not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
            latest = node if _is_float(node) else latest
            finished += [node] if node in of_weights and _is_float(node) else []
    joint.graph.eliminate_dead_code()


class _Region:
    """XLA would merge each copy with its original, or run it early. So a region's inputs pass
    through a select that changes nothing, but has to wait for the gradients that come before.
    """

    def __init__(self, dropped: set[fx.Node], gradients: list[fx.Node]) -> None:
        self._dropped, self._copies = dropped, dict[fx.Node, fx.Node]()
        # Not sums: XLA would merge one with the sum that makes a bias's gradient, and skip that.
        norms = (_call(aten.linalg_vector_norm.default, gradient) for gradient in gradients)
        total = reduce(partial(_call, aten.add.Tensor), norms)
        self._never = _call(aten.gt.Scalar, total, math.inf)

    def copy_of(self, wanted: fx.Node) -> fx.Node:
        stack = [wanted]  # a region can be deeper than Python's recursion limit
        while stack:
            node = stack.pop()
            if node in self._copies:
                continue
            if node not in self._dropped:
                self._copies[node] = self._delayed(node)
            elif missing := [n for n in node.all_input_nodes if n not in self._copies]:
                stack += [node, *missing]
            else:
                self._copies[node] = node.graph.node_copy(node, self._copies.__getitem__)
        return self._copies[wanted]

    def _delayed(self, node: fx.Node) -> fx.Node:
        if node.op != "call_function" or not _is_float(node):
            return node
        value = node.meta["val"]
        if value.device != self._never.meta["val"].device:
            return node
        delayed = _call(aten.masked_fill.Scalar, node, self._never, 0.0)
        # The copies that read it have been traced for the original's strides.
        return delayed if describe(delayed.meta["val"]) == describe(value) else node


def _may_drop(node: fx.Node, forward: set[fx.Node]) -> bool:
    """What leaves its region is kept, and so is what a second run might not give again."""
    is_known = is_getitem(node) or getattr(node.target, "namespace", None) in ("aten", "prims")
    region, tensors = node.meta.get("ac_graph_id"), _tensors(node)
    readers = (user for user in node.users if user in forward and _tensors(user))
    return (
        node.meta.get("recompute") in _RECOMPUTED
        and is_known
        and bool(tensors)
        and not has_free_unbacked_symbols(tensors)
        and all(user.meta.get("ac_graph_id") == region for user in readers)
    )


def _call(op: Any, first: fx.Node, *others: Any) -> fx.Node:
    node = first.graph.call_function(op, (first, *others))
    node.meta["val"] = op(*fx.map_arg(node.args, lambda source: source.meta["val"]))
    return node


def _tensors(node: fx.Node) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def _is_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_floating_point()
