"""Follows one trace of Dynamo's, and decides for each call of a module whether to read it.

Some objects of that trace are given a subclass, which reports here. Dynamo's own classes, and so
every other trace, stay as they are.
"""

from __future__ import annotations

import itertools
import logging
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import variables as vt
from torch2xla.cache.key import tracing_switches
from torch2xla.frontend.repeats import hooks
from torch2xla.frontend.repeats.recording import Different, Recording, Update, require
from torch2xla.frontend.repeats.replay import Replay
from torch2xla.frontend.repeats.sources import UNKNOWN, Move, Objects, is_under, path_of
from torch2xla.frontend.repeats.twins import are_equal
from torch2xla.frontend.repeats.values import Form

log = logging.getLogger(__name__)

# For one class at one line. Past this, blocks are taken to be all different.
MAX_RECORDINGS = 8


@contextmanager
def blocks_read_once(code: CodeType) -> Iterator[None]:
    """Around Dynamo's compile of a frame of this code."""
    watcher: Watcher | None = None

    def start(tx: Any) -> None:
        nonlocal watcher
        if watcher is None or not (watcher.output is tx.output or watcher.has_failed):
            hooks.attach(watcher := Watcher(tx))

    with hooks.detached_afterwards(), vt.before_each_trace(code, start):
        yield


class Watcher:
    def __init__(self, tx: Any) -> None:
        self.output, self._objects = tx.output, Objects(tx)
        # A replay went wrong half way, and so the next attempt at this frame has none.
        self.has_failed = False
        self.open: list[Recording] = []
        self.is_updating = False
        self._known: dict[Hashable, list[Recording]] = {}
        self._mutated: list[Any] = []
        self._in_caches: dict[int, Any] = {}
        self._late_guards: list[Any] = []

    def note_mutation(self, variable: Any) -> None:
        if self.is_updating:
            self._in_caches[id(variable)] = variable
        else:
            self._mutated.append(variable)

    def call(
        self, tx: Any, module: Any, args: list[Any], kwargs: dict[str, Any], read: Callable[[], Any]
    ) -> Any:
        if not self._is_block(tx, module):
            return read()
        key = type(module.value), tuple(kwargs), *_lines(tx)
        known, values = self._known.setdefault(key, []), [*args, *kwargs.values()]
        try:
            for recording in known:
                try:
                    replay = self._replay_of(recording, tx, module, Form.of_all(values))
                except Different as reason:
                    log.debug("%s is not a repeat: %s", module.source.name, reason)
                else:
                    return self._run(replay, module)
            if len(known) >= MAX_RECORDINGS:
                return read()
            return self._record(tx, module, values, read, known)
        finally:
            self._install_late_guards()

    def _install_late_guards(self) -> None:
        if not self.open:
            vt.install_guard(*self._late_guards)
            self._late_guards.clear()

    def _is_block(self, tx: Any, module: Any) -> bool:
        """A module with children, reached as a child itself. Less is as quickly read as checked."""
        holder = getattr(path_of(module), "base", None)
        return (
            getattr(holder, "member", None) == "_modules"
            and next(module.value.children(), None) is not None
            and vt.is_at_top_level(tx)
            and not (self.is_updating or _torch.transforms_active())
        )

    def _record(
        self, tx: Any, module: Any, values: list[Any], read: Callable[[], Any], known: list[Any]
    ) -> Any:
        recording = Recording(module, self._state(tx), len(self._mutated), len(tx.nn_module_stack))
        before, last = Form.of_all(values), self._last_node()
        self.open.append(recording)
        try:
            with hooks.watching([x.variable for x in before.walk() if _is_cache(x)]):
                result = read()
        finally:
            self.open.pop()
        try:
            require(self._state(tx) == recording.state, "it changes a setting")
            require(before.is_current, "it changes an argument")
            recording.args, recording.result = Form.of_all(values), Form.of(result)
            recording.nodes = self._nodes_after(last)
            recording.updates = [
                update._replace(after=None) if update.after is last else update
                for update in recording.updates
            ]
            recording.all_guards = list(self.output.guards)
            caches = {id(x.variable) for x in before.walk() if _is_cache(x)}
            require(all(id(u.cache) in caches for u in recording.updates), "it has its own cache")
            visible = self._visible(recording.args, [recording.path])
            arguments = {id(x.variable): x.variable for x in recording.args.walk()}
            self._check_unchanged(recording, visible | arguments)
            self._check_no_attributes(recording.result)
            recording.check_repeatable(tx, visible)
            known.append(recording)
        except Different as reason:
            log.debug("%s cannot be repeated: %s", module.source.name, reason)
        return result

    def _replay_of(self, recording: Recording, tx: Any, module: Any, args: Form) -> Replay:
        require(self._state(tx) == recording.state, "a setting differs")
        visible = self._visible(args, [recording.path, path_of(module)])
        pairing = recording.check_arguments(args, visible)
        self._check_unchanged(recording, visible)
        move = Move(recording.path, path_of(module))
        recording.check_module(module, move, self._objects, self.output.side_effects)
        replay = Replay(tx, recording, pairing, move, self._objects)
        for outer in self.open:
            outer.touched |= recording.touched
        return replay

    def _run(self, replay: Replay, module: Any) -> Any:
        try:
            return replay.run(module, self.update)
        except Exception as error:
            log.info("Reading every repeat of a block: %s", error)
            self.has_failed = True
            raise vt.StartOver(restart_reason="a block differs from its twin") from error

    def update(
        self, tx: Any, cache: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, list[fx.Node]]:
        """Traces a call of the cache's `update`, and notes it in each open recording."""
        values = [*args, *kwargs.values()]
        forms, last = Form.of_all(values), self._last_node()
        # The guard on a layer's index comes later, so that one from any other use of it shows.
        for i, x in enumerate(values):
            if Form.of(x).is_index:
                self._late_guards.append(x.source.make_guard(vt.GuardBuilder.EQUALS_MATCH))
                values[i] = vt.ConstantVariable.create(x.peek_value())
        self._install_late_guards()
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        self.is_updating = True
        try:
            method = cache.tp_getattro_impl(tx, "update")
            result = method.call_function(tx, values[: len(args)], named)
            vt.LazyVariableTracker.realize_all(result)
        except BaseException:  # which the block might catch
            self.is_updating = False
            self.note_cache_read()
            raise
        self.is_updating = False
        if any(id(x.variable) in self._in_caches for x in forms.walk()):
            self.note_cache_read()
        nodes = self._nodes_after(last)
        update = Update(cache, forms, tuple(kwargs), Form.of(result), last, nodes)
        for recording in self.open:
            recording.updates.append(update)
        return result, nodes

    def note_cache_read(self) -> None:
        if not self.is_updating:
            for recording in self.open:
                recording.reads_cache = True

    def _visible(self, args: Form, blocks: list[Any]) -> dict[int, Any]:
        """By id: what traced code has stored where any code can see it, or passes in objects."""
        effects = self.output.side_effects
        found: dict[int, Any] = {}
        self._check_no_attributes(args)
        lasting = self._lasting()
        stored = [effects.store_attr_mutations.get(x) for x in lasting]
        held = [x for x in lasting if not isinstance(x, vt.UserDefinedObjectVariable)]
        objects = [x.variable for x in args.walk() if x.is_opaque and not _is_cache(x)]
        vt.VariableTracker.visit(
            lambda x: found.setdefault(id(x), x), [stored, held, objects], side_effects=effects
        )
        for variable in (*found.values(), *(x.variable for x in args.walk() if _is_cache(x))):
            for path in blocks:
                is_part = is_under(variable.source, path)
                holds_it = variable.source is not None and variable.source.name == path.base.name
                require(not (is_part or holds_it), "a part of it is also reached from outside")
        return found

    def _state(self, tx: Any) -> list[Any]:
        """What a block has to find as the recorded one did, and to leave so."""
        stores, attributes = self.output.side_effects.store_attr_mutations, {}
        for owner in self._lasting():
            for name, variable in stores.get(owner, {}).items():
                if not Form.of(variable).is_constant:
                    attributes[id(owner), name] = [variable.unwrap()]
                elif not are_equal(variable.value, _attribute(owner, name)):
                    attributes[id(owner), name] = [type(variable.value), repr(variable.value)]
        switches = *tracing_switches(), torch.get_default_dtype()
        return [*vt.interpreter_state(tx), *switches, attributes]

    def _lasting(self) -> list[Any]:
        changed = {id(x): x for x in self._mutated if vt.outlives_the_trace(x)}
        return list(changed.values())

    def _check_unchanged(self, recording: Recording, visible: dict[int, Any]) -> None:
        require(self._in_caches.keys().isdisjoint(visible), "it can see into its cache")
        for variable in self._mutated[recording.first_mutation :]:
            is_lasting = vt.outlives_the_trace(variable)
            if is_lasting and vt.has_only_attributes(variable):
                continue  # `_state` has those
            is_seen = is_lasting or id(variable) in visible
            require(not is_seen, "something that it can see is changed")

    def _check_no_attributes(self, form: Form) -> None:
        stores = self.output.side_effects.store_attr_mutations
        tensors = (x.variable for x in form.walk() if x.node is not None)
        require(not any(x in stores for x in tensors), "a tensor has an attribute")

    def _last_node(self) -> Any:
        return next(self._calls_backwards(), None)

    def _nodes_after(self, last: fx.Node | None) -> list[fx.Node]:
        require(last is None or not vt.is_erased(last), "it rewrites the graph")
        return list(itertools.takewhile(lambda n: n is not last, self._calls_backwards()))[::-1]

    def _calls_backwards(self) -> Iterator[fx.Node]:
        nodes = reversed(self.output.graph.nodes)
        return itertools.takewhile(lambda node: node.op != "placeholder", nodes)


def _attribute(owner: Any, name: str) -> Any:
    """As it was before the trace."""
    return getattr(vars(owner).get("value"), "__dict__", {}).get(name, UNKNOWN)


def _lines(tx: Any) -> Iterator[tuple[CodeType, int]]:
    """Copied nodes name the lines that led to the recorded call."""
    while tx is not None:
        yield tx.f_code, tx.lineno
        tx = tx.parent


def _is_cache(form: Form) -> bool:
    """One of transformers' own, whose `update` changes nothing but the cache."""
    caches = sys.modules.get("transformers.cache_utils")
    if caches is None or not issubclass(type(form.variable), vt.UserDefinedObjectVariable):
        return False
    kind = form.variable.python_type()
    return issubclass(kind, caches.Cache) and kind.__module__ == caches.__name__
