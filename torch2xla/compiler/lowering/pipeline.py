"""The passes that every entry point runs between a captured graph and the walker."""

from __future__ import annotations

from collections.abc import Sequence

import sympy
from torch import fx

from torch2xla._compat import _torch
from torch2xla.compiler.lowering.support import Support, legalize
from torch2xla.compiler.passes.causal import find_causal_masks
from torch2xla.compiler.passes.padding.pad import Padded, pad
from torch2xla.compiler.passes.quantized import join_dequantizing
from torch2xla.compiler.passes.rewrites import rewrite
from torch2xla.compiler.passes.specialize import specialize
from torch2xla.converters import Target
from torch2xla.graph.editing import copy_of
from torch2xla.graph.symbols import Bindings, Sizes
from torch2xla.kernels.nodes import is_call


def prepare(
    graph: fx.Graph, bindings: Bindings, target: Target, rules: type = _torch.NumberRules
) -> fx.Graph:
    """A specialised copy of a captured graph, which the Walker can run."""
    static = specialize(graph, bindings, rules)
    legalize(static, target, may_write=True)
    rewrite(static, is_call)
    if target.generation:
        find_causal_masks(static, is_call)
    if target.folds_rows:
        join_dequantizing(static, is_call)
    return static


def prepare_padded(
    graph: fx.Graph, symbols: Sequence[sympy.Symbol], example: Sizes, support: Support
) -> tuple[tuple[fx.Graph, Padded] | None, list[fx.Node]]:
    """As `pad`, after the rewrites that it would hinder. Its graph then goes to `prepare`."""
    graph = copy_of(graph)
    rewrite(graph, is_call, is_specialised=False)
    return pad(graph, symbols, example, support)
