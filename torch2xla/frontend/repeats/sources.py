"""The expressions by which Dynamo reaches objects, and how a block's become another block's."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from functools import partial
from traceback import StackSummary
from typing import Any

from torch2xla._compat._torch import variables as vt
from torch2xla.frontend.repeats.twins import CONSTANTS

UNKNOWN = object()


def path_of(module: Any) -> Any:
    """The source of a module's variable, without the wrappers that only say what it is."""
    source = module.source
    while isinstance(source, vt.NNModuleSource):
        source = source.base
    return source


def is_under(source: Any, path: Any) -> bool:
    # A child's path ends in a bracket, so it begins no sibling's.
    return source is not None and path.name in source.name


class Objects:
    """What the sources of one trace stand for."""

    def __init__(self, tx: Any) -> None:
        self._read = tx.output.root_tracer.traced_sources
        self._scope = {"G": tx.f_globals, "L": tx.f_locals}
        self._values: dict[Any, Any] = {}
        self._routes: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        self._indexed = 0

    def at(self, source: Any) -> Any:
        try:
            return source.get_value(self._scope, {}, self._values)
        except Exception:  # one that Dynamo made up, or that this block lacks
            return UNKNOWN

    def routes(self) -> dict[int, dict[str, Any]]:
        """By an object's id, each source through which Dynamo has read it so far, by name."""
        for source in list(self._read)[self._indexed :]:
            value = self.at(source)
            if value is not UNKNOWN and type(value) not in CONSTANTS:
                self._routes[id(value)][source.name] = source
        self._indexed = len(self._read)
        return self._routes


class Move:
    """Turns sources and guards under one path into those under another."""

    def __init__(self, old: Any, new: Any) -> None:
        self._old, self._new = old, new
        self._done: dict[Any, Any] = {}

    def __call__(self, source: Any) -> Any:
        if not is_under(source, self._old):
            return source
        if (moved := self._done.get(source)) is None:
            if source.name == self._old.name and not isinstance(source, vt.NNModuleSource):
                moved = self._new
            else:
                parts = ((f.name, getattr(source, f.name)) for f in dataclasses.fields(source))
                changes = {name: self(x) for name, x in parts if isinstance(x, vt.Source)}
                moved = dataclasses.replace(source, **changes)
            self._done[source] = moved
        return moved

    def guard(self, guard: Any) -> Any:
        check = guard.create_fn
        if (alias := alias_in(guard)) is not None:
            check = partial(check.func, source_b=self(alias))
        # Dynamo would format a stack for each guard, whether or not it ever fails.
        return vt.Guard(self(guard.originating_source), check, user_stack=StackSummary())


def alias_in(guard: Any) -> Any:
    """For a guard that two sources are one object, the second."""
    return getattr(guard.create_fn, "keywords", {}).get("source_b")
