"""The sizes that a wrapper's inputs have had, across the graphs that Dynamo made for them.

A size that was fixed in one graph, as in the first call, is a symbol in a later one.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping
from types import CodeType

import sympy
from torch import Tensor, fx, nn

from torch2xla._compat import _torch
from torch2xla.graph.spec import Size, describe
from torch2xla.options import Options

Extents = Mapping[sympy.Symbol, set[int]]
# Of a Dynamo graph: each input's source, one of its dimensions, and the size.
InputSizes = list[tuple[str, int, Size]]

# For each dimension of each input. Each wrapper and each step has an Options object of its own.
_sizes: weakref.WeakKeyDictionary[Options, dict[Hashable, set[Size]]] = weakref.WeakKeyDictionary()


def input_sizes(module: fx.GraphModule) -> InputSizes:
    inputs = module.graph.find_nodes(op="placeholder")
    examples = ((_torch.source_name(node), node.meta.get("example_value")) for node in inputs)
    return [
        (source, dim, size)
        for source, value in examples
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        for dim, size in enumerate(describe(value).shape)
    ]


def note(options: Options, code: CodeType, inputs: InputSizes) -> None:
    sizes = _sizes.setdefault(options, defaultdict(set))
    for source, dim, size in inputs:
        sizes[code.co_filename, code.co_firstlineno, code.co_name, source, dim].add(size)


def across_graphs(options: Options, extents: Extents) -> Extents:
    """Each symbol's own values, and those that its dimension had in other graphs."""
    found = {symbol: set(values) for symbol, values in extents.items()}
    for sizes in list(_sizes.get(options, {}).values()):
        values = {n for s in sizes for n in ([s] if isinstance(s, int) else extents.get(s, ()))}
        for symbol in sizes & found.keys():
            found[symbol] |= values
    return found
