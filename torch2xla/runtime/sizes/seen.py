"""The sizes that a wrapper's inputs have had, across the graphs that Dynamo made for them.

A size that was fixed in one graph, as in the first call, is a symbol in a later one.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping

import sympy
from torch import Tensor, fx, nn

from torch2xla._compat import _torch
from torch2xla.graph.spec import Size, describe
from torch2xla.options import Options

Extents = Mapping[sympy.Symbol, set[int]]

# For each dimension of each input. Each wrapper and each step has an Options object of its own.
_sizes: weakref.WeakKeyDictionary[Options, dict[Hashable, set[Size]]] = weakref.WeakKeyDictionary()


def note_inputs(options: Options, frame: Hashable, module: fx.GraphModule) -> None:
    sizes = _sizes.setdefault(options, defaultdict(set))
    for node in module.graph.find_nodes(op="placeholder"):
        value = node.meta.get("example_value")
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            for dim, size in enumerate(describe(value).shape):
                sizes[frame, _torch.source_name(node), dim].add(size)


def across_graphs(options: Options, extents: Extents) -> Extents:
    """Each symbol's own values, and those that its dimension had in other graphs."""
    found = {symbol: set(values) for symbol, values in extents.items()}
    for sizes in list(_sizes.get(options, {}).values()):
        values = {n for s in sizes for n in ([s] if isinstance(s, int) else extents.get(s, ()))}
        for symbol in sizes & found.keys():
            found[symbol] |= values
    return found
