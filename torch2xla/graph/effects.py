"""Frees torch's error checks from the tokens that order side effects."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from torch2xla.graph.facts import facts, note
from torch2xla.graph.ops import op_name


def _is_effect(node: fx.Node) -> bool:
    return node.op == "call_function" and op_name(node.target) == "higher_order.with_effects"


def unwrap_checks(graph: fx.Graph) -> None:
    """A check needs no token: a program reports the first failure in the graph's order."""
    for node in list(graph.nodes):
        if not _is_effect(node):
            continue
        token: Any = node.args[0]
        if node.args[1] is not torch.ops.aten._linalg_check_errors.default:
            continue
        for user in list(node.users):
            user.replace_all_uses_with(token)
            graph.erase_node(user)
        with graph.inserting_before(node):
            check = graph.call_function(node.args[1], node.args[2:], node.kwargs)
        note(check, spec=None, origin=facts(node).origin._replace(op=op_name(check.target)))
        graph.erase_node(node)
