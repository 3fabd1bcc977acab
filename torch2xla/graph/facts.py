"""What a captured graph knows of each of its nodes. Nothing else reads or writes a node's meta."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor, fx


class Role(Enum):
    """What an input is to its graph."""

    WEIGHT = "a parameter or buffer that the graph only reads"
    STATE = "a tensor that the graph writes, by a trailing copy_"
    DATA = "any other tensor"
    SIZE = "a size, or another Python number"


class Origin(NamedTuple):
    """The traced op that a node stands for, however the passes have rewritten it."""

    op: str = ""
    stack_trace: str | None = None
    module_path: str = ""


_NOWHERE = Origin()


@dataclass(frozen=True, slots=True)
class Facts:
    # As `spec.describe` gives it.
    spec: Any = None
    origin: Origin = _NOWHERE
    # Of a placeholder.
    role: Role | None = None
    # Of a get_attr: a tensor, or a control-flow body. Specialising turns a module into its graph.
    constant: Tensor | fx.GraphModule | fx.Graph | None = None
    # Of a forward graph's output: from this position on, only the backward graph reads them.
    first_saved: int | None = None


_UNKNOWN = Facts()


def facts(node: fx.Node) -> Facts:
    return node.meta.get("facts", _UNKNOWN)


def note(node: fx.Node, like: fx.Node | None = None, **changes: Any) -> fx.Node:
    """Gives the node its own facts, or those of `like`, with these changes."""
    node.meta = {"facts": replace(facts(like or node), **changes)}
    return node


def body_of(node: fx.Node) -> fx.Graph | None:
    """The control-flow body that a get_attr holds."""
    constant = facts(node).constant
    if isinstance(constant, fx.GraphModule):
        return constant.graph
    return constant if isinstance(constant, fx.Graph) else None
