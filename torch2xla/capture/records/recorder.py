"""Finds a frame's record in the disk cache, and stores one for a frame that had to be traced."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, fx, nn

from torch2xla._compat import _torch
from torch2xla._compat._torch import dynamo, frames
from torch2xla.capture import attention
from torch2xla.capture.linking import Linked
from torch2xla.capture.records import record as records
from torch2xla.capture.records.descriptions import (
    NoRecord,
    class_name,
    code_digest,
    digest,
    identity,
)
from torch2xla.capture.records.probe import Change
from torch2xla.capture.records.record import Graph, Match
from torch2xla.compiler.cache import preloading
from torch2xla.compiler.cache.folder import DiskCache
from torch2xla.compiler.cache.key import Key, base_key, tracing_switches
from torch2xla.errors import Error, explain, summary, user_line
from torch2xla.options import Options
from torch2xla.runtime.sizes import seen
from torch2xla.runtime.verification.verify import VerificationError

log = logging.getLogger(__name__)

# How many records a frame keeps for other inputs, and how many for other code or values.
MAX_FOR_INPUTS, MAX_FOR_CHANGES = 64, 8


class Recorder:
    """Looks after one frame, while Dynamo's callback runs for it."""

    def __init__(self, frame: Any, options: Options, purpose: Any, is_forced: bool) -> None:
        """The repr of `purpose` tells all else that the backend's work depends on.

        `is_forced` says that Dynamo will trace the frame even if its rules would skip it.
        """
        self._frame, self._options, self._purpose = frame, options, purpose
        self._disk: DiskCache | None = None
        self._key: Key | None = None
        self._misses: dict[str, Change] = {}
        self._graphs: dict[str, Graph] = {}
        self.match: Match | None = None
        self._obstacle = _obstacle()
        with self._giving_up_on_error():
            if not self._obstacle and (is_forced or not frames.is_skipped(frame)):
                self._key, self._disk = self._frame_key(), DiskCache.open(options)
                self._obstacle = None if self._disk else "the disk cache is off"

    @property
    def is_on(self) -> bool:
        return self._disk is not None

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        """A call never fails for the sake of a record."""
        try:
            yield
        except Error:
            raise
        except Exception as error:
            log.debug("No record is used or made", exc_info=error)
            is_foreseen = isinstance(error, NoRecord)
            self._obstacle = str(error) if is_foreseen else f"recording failed ({summary(error)})"
            self._disk = None

    def _frame_key(self) -> Key:
        whole, rest = frames.resumed(self._frame.f_code)
        state = identity(frames.thread_state()), tracing_switches()
        hooks = [len(table) for table in dynamo.GLOBAL_HOOKS]
        options = self._options.freeze, bool(attention.replacements(self._options))
        python = sys.version, sys.flags.optimize, os.environ.get("PYTHONHASHSEED")
        with _torch.no_torch_function():
            arguments = _sketch(dict(self._frame.f_locals))
        frame = code_digest(whole), rest, self._frame.f_globals.get("__name__"), arguments
        return base_key().joined("records", frame, state, hooks, options, python, self._purpose)

    def _index(self) -> list[str]:
        return (self._disk and self._key and self._disk.load(self._key)) or []

    def look(self) -> Match | None:
        """The oldest comes first, so that a job takes the path of its last run."""
        if self._disk and self._key:
            preloading.begin(self._options, self._disk, self._key)
        for name in self._index():
            try:
                with _torch.no_torch_function():
                    stored = self._disk.load(Key(name))  # type: ignore[union-attr]
                    found = stored.other_shape(self._frame) or stored.load().match(self._frame)
            except Exception as error:
                log.info("Ignoring a record that does not load: %s", summary(error))
                continue
            if isinstance(found, Match):
                frames.teach_sizes(self._frame, found.record.sizes_learnt)
                self.match = found
                return found
            self._misses[name] = found
        return None

    def install(self, frame_state: Any) -> Any:
        """What Dynamo's callback should give for the record that was found, or None."""
        with self._giving_up_on_error():
            return self.match and self.match.install(self._frame, frame_state, self._options)
        return None

    def note_graph(self, module: fx.GraphModule, sizes: seen.InputSizes, linked: Linked) -> None:
        if self._disk:
            with self._giving_up_on_error():
                self._graphs[frames.graph_name(module)] = Graph.of(module, sizes, linked)

    def finish(self, trace: Any, result: Any, stores: bool) -> str:
        """After a trace. Says how the frame would start in a new process, and why it has not."""
        stored = None
        if self._disk and trace and result.guarded_code:
            graph = next((g for name, g in self._graphs.items() if name in trace.installed), None)
            with self._giving_up_on_error(), _torch.no_torch_function():
                stored = records.make(self._frame, trace, result.guarded_code.code, graph)
        if not (stored and self._disk and self._key):
            cause = self._obstacle or "Dynamo gives up on it, as for a graph break in a loop"
            return f"It is traced in each process, because {cause}."
        if self.match:
            if self._options.verify:
                self._compare(self.match.record, stored.load())
            return "It has a record, so a new process does not trace it."
        if stores:
            self._store(self._disk, self._key, stored)
        if changes := list(self._misses.values()):
            return f"Its last record does not apply, because {changes[-1].what}."
        return "It has no record yet for such arguments and settings. Its first call makes one."

    def _store(self, disk: DiskCache, key: Key, stored: records.Stored) -> None:
        name = key.joined(digest(stored.data)).digest
        disk.store(Key(name), stored)
        stale = [name for name, change in self._misses.items() if not change.is_of_inputs]
        dropped = {name, *stale[: -MAX_FOR_CHANGES + 1]}
        kept = [other for other in self._index() if other not in dropped and disk.has(Key(other))]
        disk.store(key, [*kept, name][-MAX_FOR_INPUTS:])

    def _compare(self, old: records.Record, new: records.Record) -> None:
        """Two traces that made the same sizes symbols have to agree."""
        sizes = [(r.graph and r.graph.sizes, r.guards.conditions) for r in (old, new)]
        if sizes[0] == sizes[1] and old.meaning() != new.meaning():
            self._disk.store(self._key, [])  # type: ignore[union-attr, arg-type]
            cause = "The compile cache's record of this call does not do what the Python code does."
            remedy = "The record is now deleted. Please report this."
            raise VerificationError(explain(cause, user_line(), remedy))


def _obstacle() -> str | None:
    if _torch.IS_BEFORE_2_14:
        return "records need torch 2.14 or newer"
    if not dynamo.traces_every_frame() or _torch.dispatch_mode_count():
        return "Dynamo is switched off, or a dispatch mode is active"
    return None


def _sketch(value: Any, depth: int = 3) -> Any:
    """Tells most models and kinds of call apart, so that few records have to be tried."""
    kind = type(value)
    if kind is dict and depth:
        return [(identity(key), _sketch(item, depth - 1)) for key, item in list(value.items())[:16]]
    if kind in (tuple, list) and depth:
        return [_sketch(item, depth - 1) for item in value[:16]]
    if issubclass(kind, nn.Module):
        weights = [p for p in nn.Module.parameters(value) if not nn.parameter.is_lazy(p)]
        first = [(p.shape, p.dtype) for p in weights[:1]]
        return class_name(kind), value.training, len(weights), first
    if kind in (Tensor, nn.Parameter):
        return value.dtype, value.ndim
    return identity(value) if kind in (FunctionType, MethodType) else class_name(kind)
