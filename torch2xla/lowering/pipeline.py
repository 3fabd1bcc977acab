"""The passes that every entry point runs between a captured graph and the walker."""

from __future__ import annotations

from torch import fx

from torch2xla._compat import _torch
from torch2xla.converters import TABLE, Target
from torch2xla.graph.ops import op_name
from torch2xla.graph.symbols import Bindings
from torch2xla.lowering.support import legalize
from torch2xla.passes.rewrites import rewrite
from torch2xla.passes.specialize import specialize


def prepare(
    graph: fx.Graph, bindings: Bindings, target: Target, rules: type = _torch.NumberRules
) -> fx.Graph:
    """A specialised copy of a captured graph, which the Walker can run."""
    static = specialize(graph, bindings, rules)
    legalize(static, target, may_write=True)
    rewrite(static, lambda op: op_name(op) in TABLE.custom)
    return static
