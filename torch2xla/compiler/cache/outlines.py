"""Spares a warm start the passes between a traced graph and its programs.

Running a stored program takes only its graph's outline. So the cache keeps the outlines of what a
pass made, and the pass runs again only if a program turns out to be missing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from torch import fx

from torch2xla.compiler.cache.folder import DiskCache
from torch2xla.compiler.cache.key import Key, captured_key
from torch2xla.converters import TABLE
from torch2xla.errors import Error, explain, user_line
from torch2xla.graph import serialize
from torch2xla.graph.facts import Role, facts
from torch2xla.graph.ops import (
    draws_numbers,
    inputs_with,
    op_name,
    outputs,
    placeholders,
    shares_a_seed,
)
from torch2xla.graph.spec import TensorSpec, spec_of, tensor_specs
from torch2xla.options import Options

T = TypeVar("T")

# A pass over fewer nodes is as quick as the disk.
MIN_NODES = 200

_STORED = (
    "key",
    "inputs",
    "results",
    "written",
    "kinds",
    "ops",
    "size",
    "stack_trace",
    "is_random",
)


class Outline:
    """A captured graph, and what is asked of it at run time. It pickles without the graph."""

    remake: Callable[[], fx.Graph]

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    @cached_property
    def graph(self) -> fx.Graph:
        made = Outline(self.remake())
        if (made.inputs, made.results, made.size) != (self.inputs, self.results, self.size):
            cause = "The compile cache describes another graph than this one."
            remedy = "Pass cache_dir=False, and please report this."
            raise Error(explain(cause, user_line(), remedy))
        return made.graph

    @cached_property
    def key(self) -> Key | None:
        return captured_key(self.graph)

    @cached_property
    def inputs(self) -> tuple[Any, ...]:
        return tuple(map(spec_of, placeholders(self.graph)))

    @cached_property
    def results(self) -> tuple[Any, ...]:
        return tuple(spec_of(n) if isinstance(n, fx.Node) else n for n in outputs(self.graph))

    @cached_property
    def written(self) -> frozenset[int]:
        return frozenset(inputs_with(self.graph, Role.STATE))

    @cached_property
    def kinds(self) -> tuple[TensorSpec, ...]:
        """One tensor for each pair of device and dtype."""
        specs = tensor_specs(list(map(spec_of, self.graph.nodes)))
        return tuple({(spec.device, spec.dtype): spec for spec in specs}.values())

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset(op_name(n.target) for n in self.graph.nodes if n.op == "call_function")

    @cached_property
    def size(self) -> int:
        return len(self.graph.nodes)

    @cached_property
    def stack_trace(self) -> str | None:
        """Of an op in the middle, which tells one graph from another better than the first."""
        origins = (facts(node).origin for node in list(self.graph.nodes)[self.size // 2 :])
        return next((origin.stack_trace for origin in origins if origin.op), None)

    @cached_property
    def is_random(self) -> bool:
        return any(draws_numbers(node) or shares_a_seed(node) for node in self.graph.nodes)


class WholeOutline(Outline):
    """One that pickles with its graph, which is unpacked only if it is asked for."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_packed": self._packed}

    @cached_property
    def _packed(self) -> bytes:
        return serialize.dumps(self.graph, self.key.lines if self.key else ())

    def remake(self) -> fx.Graph:  # type: ignore[override]
        return serialize.loads(self._packed, self.key.lines if self.key else ())


def derived(
    source: Outline,
    setting: Any,
    derive: Callable[[], tuple[Sequence[fx.Graph], T]],
    options: Options,
) -> tuple[list[Outline], T]:
    """What `derive` gives, with an outline for each graph.

    Besides the source, it may depend only on what the repr of `setting` tells. None is no setting.
    It may be called much later, so it must hold no tensor.
    """
    is_worth_it = setting is not None and source.size >= MIN_NODES
    disk = DiskCache.open(options) if is_worth_it else None
    key = disk and source.key and source.key.joined(setting, sorted(TABLE.custom))
    if disk and key and (entry := disk.load(key)) is not None:
        once = cache(derive)
        for i, outline in enumerate(entry[0]):
            outline.remake = partial(lambda i: once()[0][i], i)
        return entry
    graphs, rest = derive()
    entry = list(map(Outline, graphs)), rest
    if disk and key:
        disk.store(key, entry)
    return entry
