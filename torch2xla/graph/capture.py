"""Turns a traced aten graph into a captured one: self-contained, and free of fake tensors."""

from __future__ import annotations

import operator
import re
from collections.abc import Container
from typing import Any

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.graph.facts import Origin, Role, facts, note
from torch2xla.graph.ops import op_name, view_root, with_roles
from torch2xla.graph.overflow import check_overflow
from torch2xla.graph.spec import ScalarSpec, describe, spec_of

aten = torch.ops.aten

_SOURCE_PREFIX = re.compile(r"^[LG]\['\w+'\]")
_SOURCE_STEP = re.compile(r"\._modules\['([^']+)'\]|\['?([^'\]]+)'?\]")


def capture(module: fx.GraphModule, weights: Container[int] = ()) -> fx.Graph:
    """`weights` are positions among the inputs of the Dynamo graph that AOTAutograd traced."""
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        if node.target is aten._assert_tensor_metadata.default:
            continue
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.type, copy.meta = None, {}
        origin = Origin(op_name(node.target), stack_trace(node), module_path(node))
        note(copy, spec=describe(node.meta.get("val")), origin=origin)
        check_overflow(node, copy)
        if node.op == "placeholder" and _torch.input_position(node) in weights:
            note(copy, role=Role.WEIGHT)
        elif node.op == "get_attr":
            value = operator.attrgetter(node.target)(module)
            if isinstance(value, fx.GraphModule):
                value = as_module(capture(value))
            note(copy, constant=value, spec=describe(value))
        elif node.target is aten.copy_.default:
            copies[node] = copy.args[0]
        elif node.target in (aten.as_strided.default, aten.as_strided_copy.default):
            _read_from_root(copy)
    _unwrap_checks(graph)
    return with_roles(graph)


def as_module(graph: fx.Graph) -> fx.GraphModule:
    """A module that runs a captured graph in PyTorch."""
    root = torch.nn.Module()
    for index, node in enumerate(graph.find_nodes(op="get_attr")):
        node.target = f"constant_{index}"
        setattr(root, node.target, facts(node).constant)
    return fx.GraphModule(root, graph)


def _read_from_root(node: fx.Node) -> None:
    """as_strided addresses the storage, which a view's own values may not cover."""
    view: Any = node.args[0]
    root = view_root(view)
    if root is view or spec_of(root).dtype != spec_of(view).dtype:
        return
    offset = node.args[3] if len(node.args) > 3 else node.kwargs.get("storage_offset")
    if offset is None:
        offset = spec_of(view).offset
        if not isinstance(offset, int):
            expr = offset
            with node.graph.inserting_before(node):
                offset = node.graph.call_function(aten.sym_storage_offset.default, (view,))
            note(offset, spec=ScalarSpec(int, expr))
    node.args, node.kwargs = (root, *node.args[1:3], offset), {}


def stack_trace(traced: fx.Node) -> str | None:
    """Without the line that autograd puts before the frames of a backward node."""
    text = traced.meta.get("stack_trace") or ""
    return text[text.find('File "') :].rstrip() if 'File "' in text else None


def module_path(traced: fx.Node) -> str:
    stack = traced.meta.get("nn_module_stack") or traced.meta.get("fwd_nn_module_stack")
    return dotted_name(next(reversed(stack.values()))[0]) if stack else ""


def dotted_name(source: str) -> str:
    """Dynamo's `L['self']._modules['layers'][0]` as `layers.0`."""
    source = _SOURCE_PREFIX.sub("", source).replace("._parameters[", "[").replace("._buffers[", "[")
    return _SOURCE_STEP.sub(lambda m: f".{m[1] or m[2]}", source).strip(".")


def _unwrap_checks(graph: fx.Graph) -> None:
    """Frees torch's error checks from the tokens that order side effects.

    A check needs no token: a program reports the first failure in the graph's order.
    """
    for node in list(graph.nodes):
        is_effect = op_name(node.target) == "higher_order.with_effects"
        if not is_effect or node.args[1] is not aten._linalg_check_errors.default:
            continue
        token: Any = node.args[0]
        for user in list(node.users):
            user.replace_all_uses_with(token)
            graph.erase_node(user)
        with graph.inserting_before(node):
            check = graph.call_function(node.args[1], node.args[2:], node.kwargs)
        note(check, spec=None, origin=facts(node).origin._replace(op=op_name(check.target)))
        graph.erase_node(node)
