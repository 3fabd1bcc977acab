"""Compiles ahead of need, for the graphs of one wrapper or step. Nothing runs."""

from __future__ import annotations

from collections import defaultdict

import sympy

from torch2xla.options import Options
from torch2xla.runtime import segment
from torch2xla.runtime.sizes import seen


def warm_graphs(options: Options) -> None:
    """The graphs are those that were given this very object."""
    runners = segment.runners_with(options)
    extents: dict[sympy.Symbol, set[int]] = defaultdict(set)
    for runner in runners:
        for symbol, size in runner.padding.buckets.extremes() if runner.padding else ():
            extents[symbol].add(size)
    sizes = seen.across_graphs(options, extents)
    for runner in runners:
        runner.warm_up(sizes)
