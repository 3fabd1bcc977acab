"""Refuses the writes of a model that its pure function would drop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torch2xla._compat._torch import exporting, pytree, training
from torch2xla.errors import UnsupportedError, explain, user_line
from torch2xla.graph.ops import ancestors, is_random
from torch2xla.interop.snapshot import Snapshot
from torch2xla.interop.trees import CONSTANTS

# By name, the leaves of each value.
Contents = dict[str, list[Any]]

_AS_BUFFER = "A pure function updates only buffers: register it as one, or return it."


def attributes(snapshot: Snapshot) -> Contents:
    """What the modules hold now, apart from the buffers that the function returns."""
    found = {}
    for path, module in snapshot.modules.items():
        parameters, buffers = exporting.own_parameters(module), exporting.own_buffers(module)
        for name, value in (vars(module) | parameters | buffers).items():
            full = f"{path}.{name}".lstrip(".")
            if value is not parameters and value is not buffers and full not in snapshot.buffers:
                found[full] = pytree.tree_leaves(value)
    return found


def changed(before: Contents, after: Contents, ignored: Any = ()) -> list[str]:
    """Leaves of the `ignored` types count as equal."""

    def is_same(a: Any, b: Any) -> bool:
        are_equal = type(a) is type(b) and isinstance(a, CONSTANTS) and a == b
        return a is b or are_equal or (isinstance(a, ignored) and isinstance(b, ignored))

    pairs = ((name, before.get(name, []), after.get(name, [])) for name in before | after)
    return [name for name, a, b in pairs if len(a) != len(b) or not all(map(is_same, a, b))]


def refuse_written(kind: str, tensors: Mapping[str, Tensor], kept: Iterable[Tensor] = ()) -> None:
    returned = set(map(id, kept))
    for name, tensor in tensors.items():
        if training.was_written(tensor) and id(tensor) not in returned:
            remedy = "Write to a .clone(), or return it." if kind == "argument" else _AS_BUFFER
            refuse(f"the {kind} {name}", remedy)


def refuse_state(snapshot: Snapshot, call: Callable[[], Any], arguments: Sequence[Tensor]) -> None:
    """In a trace that is thrown away: calls twice, to tell state in attributes from a memo.

    Nothing is lost with a memo, such as weight norm's, since each call can make it again.
    """
    graph: fx.Graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
    before, start = attributes(snapshot), len(graph.nodes)
    call()
    after, middle = attributes(snapshot), len(graph.nodes)
    names, inputs = changed(before, after), set(map(exporting.node_of, arguments))
    stored = [(name, x) for name in names for x in after.get(name, ()) if isinstance(x, Tensor)]
    for name, tensor in stored:
        sources = ancestors(filter(None, [exporting.node_of(tensor)]))
        read = {id(exporting.constant_of(n)) for n in sources if n.op == "get_attr"}
        reads_itself = not read.isdisjoint(map(id, before.get(name, ())))
        is_state = reads_itself or sources & inputs or any(map(is_random, sources))
        if is_state or name in snapshot.parameters:
            refuse(name)
    call()
    ops = [node.op == "call_function" and node.target for node in graph.nodes]
    differs = not stored and ops[start:middle] != ops[middle:]
    for name in changed(after, attributes(snapshot), Tensor) or names * differs:
        refuse(name)


def refuse(what: str, remedy: str = _AS_BUFFER) -> NoReturn:
    cause = f"The model's forward changes {what}, and the JAX function would drop that."
    raise UnsupportedError(explain(cause, user_line(), remedy))
