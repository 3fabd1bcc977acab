"""Finds the stretches of a graph that do the same, such as the layers of a transformer."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from torch import fx

# With fewer, taking a block apart costs as much as it saves.
MIN_REPEATS = 3
MIN_CALLS = 6


@dataclass(frozen=True, eq=False)
class Stretch:
    # Its calls, what they read, and those that the rest of the graph reads.
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    results: list[fx.Node]

    @classmethod
    def of(cls, nodes: list[fx.Node]) -> Stretch:
        inside = set(nodes)
        inputs = dict.fromkeys(x for n in nodes for x in n.all_input_nodes if x not in inside)
        return cls(nodes, list(inputs), [n for n in nodes if not inside.issuperset(n.users)])

    def by_itself(self) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
        """A graph of its own, and each node's copy there. Inputs are given no meta."""
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(self.inputs)}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self.results])
        return graph, copies


def recurring(
    nodes: Sequence[fx.Node],
    owner: Callable[[fx.Node, int], Hashable],
    key_of: Callable[[Stretch], Hashable],
) -> dict[Stretch, Hashable]:
    """The outermost stretches that have one owner, and a key that recurs.

    `owner` gives the module that a node is in at some depth, if any. A key of None never recurs.
    """
    found: dict[Stretch, Hashable] = {}
    pending, depth = [list(nodes)], 0
    while pending:
        groups = (g for part in pending for g in itertools.groupby(part, lambda n: owner(n, depth)))  # noqa: B023
        parts = [part for name, group in groups if name and len(part := list(group)) >= MIN_CALLS]
        lengths = Counter(map(len, parts))
        stretches = [Stretch.of(part) for part in parts if lengths[len(part)] >= MIN_REPEATS]
        keys = {stretch: key for stretch in stretches if (key := key_of(stretch)) is not None}
        counts = Counter(keys.values())
        found |= {stretch: key for stretch, key in keys.items() if counts[key] >= MIN_REPEATS}
        taken = {stretch.nodes[0] for stretch in found}
        pending, depth = [part for part in parts if part[0] not in taken], depth + 1
    return found
