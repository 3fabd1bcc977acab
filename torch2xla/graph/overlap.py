"""Whether the values that an op writes into a tensor could be computed from that tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

from torch import fx

from torch2xla.graph.spec import ScalarSpec, spec_of

# A target with a longer history is assumed to overlap, so that a chain of writes costs linear time.
_LONGEST_HISTORY = 64


def may_read_target(write: fx.Node) -> bool:
    """False only if the first argument and the others have no input in common.

    Comparing inputs, and not the nodes between, also covers equal values that a compiler merges.
    """
    target, *others = _tensors((write.args, write.kwargs))
    history = list(islice(_ancestors([target]), _LONGEST_HISTORY))
    if len(history) == _LONGEST_HISTORY:
        return True
    origins = set(_origins(history))
    return any(origin in origins for origin in _origins(_ancestors(others)))


def _tensors(arguments: fx.node.Argument) -> list[fx.Node]:
    nodes: list[fx.Node] = []
    fx.node.map_arg(arguments, nodes.append)
    return [node for node in nodes if not isinstance(spec_of(node), ScalarSpec)]


def _ancestors(nodes: list[fx.Node]) -> Iterator[fx.Node]:
    pending, seen = list(nodes), set(nodes)
    while pending:
        node = pending.pop()
        yield node
        fresh = [source for source in node.all_input_nodes if source not in seen]
        seen.update(fresh)
        pending += fresh


def _origins(nodes: Iterable[fx.Node]) -> Iterator[fx.Node | None]:
    """The graph inputs among the nodes, and None for each tensor made from nothing."""
    for node in nodes:
        if isinstance(spec_of(node), ScalarSpec):
            continue
        if node.op == "placeholder":
            yield node
        elif not _tensors(node.all_input_nodes):
            yield None
