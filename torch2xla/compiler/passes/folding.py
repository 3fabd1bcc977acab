"""Splits an inference graph into what depends on its weights alone, and the rest."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.compiler.passes.quantized import INTEGER_WEIGHTS
from torch2xla.graph.editing import Inserter, add_input, copy_of, remove_unused
from torch2xla.graph.facts import note
from torch2xla.graph.ops import ancestors, is_random, placeholders, view_root, viewed, with_roles
from torch2xla.graph.spec import TensorSpec, spec_of
from torch2xla.graph.symbols import symbols_of

aten = torch.ops.aten


@dataclass(frozen=True)
class Folded:
    # From the inputs at `weights` to the constants.
    constants: fx.Graph
    # From the inputs at `others`, then the constants, to the original outputs.
    main: fx.Graph
    weights: list[int]
    others: list[int]


def fold(graph: fx.Graph, weight_positions: set[int], has_kernels: bool = False) -> Folded:
    graph = copy_of(graph)
    inputs = placeholders(graph)
    # What is written or returned belongs to the caller, and cannot be a shared constant.
    live = {view_root(node) for node in graph.output_node().all_input_nodes}
    live |= {node.all_input_nodes[0] for node in graph.nodes if _torch.is_mutable(node.target)}
    weights = {inputs[i] for i in weight_positions if not symbols_of(spec_of(inputs[i]))} - live

    _fold_batch_norms(graph, _constant_nodes(graph, weights, live))
    # On the CPU, one native kernel takes them as they are.
    if not has_kernels or any(spec_of(weight).device.type != "cpu" for weight in weights):
        _merge_projections(graph, _constant_nodes(graph, weights, live))
    constant = _constant_nodes(graph, weights, live)
    remove_unused(graph, constant - weights)

    # Views stay with their users, where they cost nothing.
    folded = {node for node in constant if not viewed(node)} & _descendants(graph, weights)
    kept = [
        node
        for node in graph.nodes
        if node in folded
        and isinstance(spec_of(node), TensorSpec)
        and _feeds_the_rest(node, folded)
    ]
    return Folded(
        _constants_graph(graph, [n for n in inputs if n in weights], kept),
        _main_graph(graph, [*(n for n in inputs if n not in weights), *kept], folded),
        [i for i, node in enumerate(inputs) if node in weights],
        [i for i, node in enumerate(inputs) if node not in weights],
    )


def _constant_nodes(graph: fx.Graph, weights: set[fx.Node], live: set[fx.Node]) -> set[fx.Node]:
    constant = set(weights)
    for node in graph.nodes:
        is_pure = not is_random(node) and not _torch.is_mutable(node.target)
        if (
            node.op == "call_function"
            and is_pure
            and _torch.is_fixed_op(node.target)
            and node not in live
            and not _dequantizes(node)
            and isinstance(spec_of(node), (TensorSpec, tuple))
            and not symbols_of(spec_of(node))
            and constant.issuperset(node.all_input_nodes)
            and not (isinstance(spec_of(node), tuple) and live.intersection(node.users))
        ):
            constant.add(node)
    return constant


def _dequantizes(node: fx.Node) -> bool:
    """Folding this would keep a copy of the weight that is several times its size."""
    dtypes = (getattr(spec_of(source), "dtype", None) for source in node.all_input_nodes)
    is_float = isinstance(spec := spec_of(node), TensorSpec) and spec.dtype.is_floating_point
    return is_float and any(dtype in INTEGER_WEIGHTS for dtype in dtypes)


def _descendants(graph: fx.Graph, roots: set[fx.Node]) -> set[fx.Node]:
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _feeds_the_rest(node: fx.Node, folded: set[fx.Node]) -> bool:
    return any(
        _feeds_the_rest(user, folded) if viewed(user) else user not in folded for user in node.users
    )


def _constants_graph(graph: fx.Graph, weights: list[fx.Node], kept: list[fx.Node]) -> fx.Graph:
    result, needed = fx.Graph(), ancestors(kept)
    copies = {node: result.node_copy(node) for node in weights}
    for node in graph.nodes:
        if node in needed and node not in copies:
            copies[node] = result.node_copy(node, copies.__getitem__)
    result.output(tuple(copies[node] for node in kept))
    return result


def _main_graph(graph: fx.Graph, inputs: list[fx.Node], folded: set[fx.Node]) -> fx.Graph:
    result, copies = fx.Graph(), {}
    for node in inputs:
        copies[node] = add_input(result, node.name, like=node)
    for node in graph.nodes:
        if (
            node not in copies
            and node not in folded
            and all(s in copies for s in node.all_input_nodes)
        ):
            copies[node] = result.node_copy(node, copies.__getitem__)
    return with_roles(result)


def _fold_batch_norms(graph: fx.Graph, constant: set[fx.Node]) -> None:
    """A convolution followed by a batch norm becomes one convolution with scaled weights."""
    target = aten._native_batch_norm_legit_no_training.default
    for norm in graph.find_nodes(op="call_function", target=target):
        conv, scale, shift, mean, variance, _, eps = norm.args
        used = [user for user in norm.users if user.users]
        if (
            conv.target is not aten.convolution.default
            or conv.args[6]  # transposed
            or len(conv.users) > 1
            or [user.args[1] for user in used] != [0]
            or not constant.issuperset([*conv.all_input_nodes[1:], *norm.all_input_nodes[1:]])
            or any(n.op != "placeholder" for n in norm.all_input_nodes[1:])
            # Scaling a narrower weight would round it a second time.
            or spec_of(conv).dtype not in (torch.float32, torch.float64)
        ):
            continue
        x, weight, bias, *geometry = conv.args
        call = Inserter(conv)
        factor = call(aten.rsqrt.default, call(aten.add.Tensor, variance, eps))
        factor = call(aten.mul.Tensor, factor, scale) if scale else factor
        offset = call(aten.sub.Tensor, bias, mean) if bias else call(aten.neg.default, mean)
        offset = call(aten.mul.Tensor, offset, factor)
        offset = call(aten.add.Tensor, offset, shift) if shift else offset
        column = call(aten.view.default, factor, [-1] + [1] * (spec_of(weight).ndim - 1))
        conv.args = (x, call(aten.mul.Tensor, weight, column), offset, *geometry)
        note(conv, spec=spec_of(used[0]))
        used[0].replace_all_uses_with(conv)
        remove_unused(graph, {norm, *norm.users})


def _merge_projections(graph: fx.Graph, constant: set[fx.Node]) -> None:
    """Linear layers that read one input, such as query, key and value, become one product."""
    groups: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            *bias, x, transposed = node.args
            if (
                x not in constant
                and transposed.target is aten.t.default
                and all(
                    n.op == "placeholder" and n in constant for n in (*bias, transposed.args[0])
                )
                and all(spec_of(b).shape == spec_of(node).shape[1:] for b in bias)
            ):
                is_flattened = x.target is aten.view.default
                groups[x.args[0] if is_flattened else x, spec_of(x).shape].append(node)
    for group in groups.values():
        if len(group) > 1:
            _merge(group)


def _merge(products: list[fx.Node]) -> None:
    first, specs = products[0], [spec_of(product) for product in products]
    call = Inserter(first)
    weights: list[Any] = [product.all_input_nodes[-1].args[0] for product in products]
    operands = [first.args[-2], call(aten.t.default, call(aten.cat.default, weights))]
    if any(len(product.args) == 3 for product in products):
        biases = [
            product.args[0]
            if len(product.args) == 3
            else call(aten.new_zeros.default, w, [s.shape[1]])
            for product, w, s in zip(products, weights, specs, strict=True)
        ]
        operands.insert(0, call(aten.cat.default, biases))
    rows, width = specs[0].shape[0], sum(spec.shape[1] for spec in specs)
    op = aten.addmm.default if len(operands) == 3 else aten.mm.default
    merged = call(op, *operands, spec=specs[0].reshaped((rows, width)))
    start = 0
    for product, spec in zip(products, specs, strict=True):
        product.target = aten.narrow_copy.default
        product.args = (merged, 1, start, spec.shape[1])
        start += spec.shape[1]
