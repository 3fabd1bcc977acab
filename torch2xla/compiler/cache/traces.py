"""The captured graphs of a Dynamo graph in the disk cache, which spare a new process the trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from torch2xla._compat._torch import aot
from torch2xla.compiler.cache.folder import DiskCache
from torch2xla.compiler.cache.key import trace_key
from torch2xla.options import Options

# One Dynamo graph has several traces where tracing assumed different things of its sizes.
MAX_VARIANTS = 4


UNCOVERED = (
    "its graph has a changing float, or a function or op of yours that Dynamo does not look into"
)


class TraceCache:
    def __init__(
        self, options: Options, module: fx.GraphModule, inputs: Sequence[Any], *purpose: Any
    ) -> None:
        self._disk, self._inputs = DiskCache.open(options), inputs
        key = self._disk and trace_key(module.graph)
        self._key = key and key.joined(purpose)
        self._variants = (self._disk and self._key and self._disk.load(self._key)) or []

    @property
    def digest(self) -> str | None:
        """None if the graph's traces cannot be cached."""
        return self._key.digest if self._key else None

    def load(self) -> Any:
        """A stored trace that holds for these inputs, or None."""
        fitting = (v for guards, v in self._variants if aot.adopt_guards(guards, self._inputs))
        return next(fitting, None)

    def store(self, traced: Any) -> None:
        if self._disk and self._key:
            variants = [(aot.size_guards(self._inputs), traced), *self._variants]
            self._disk.store(self._key, variants[:MAX_VARIANTS])
