"""The passes that every entry point runs between a captured graph and the walker."""

from __future__ import annotations

from torch import fx

from torch2xla import _torch
from torch2xla.converters import Target
from torch2xla.graph.specialize import specialize
from torch2xla.graph.symbols import Bindings
from torch2xla.lowering.support import legalize


def prepare(
    graph: fx.Graph, bindings: Bindings, target: Target, rules: type = _torch.NumberRules
) -> fx.Graph:
    """A specialised copy of a functional captured graph, which the Walker can run."""
    static = specialize(graph, bindings, rules)
    legalize(static, target)
    return static
