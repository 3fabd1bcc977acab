"""All that a later process needs of one traced frame, and its form as bytes."""

from __future__ import annotations

import enum
import importlib
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import frames
from torch2xla.capture.linking import Linked
from torch2xla.capture.records.descriptions import LITERALS, NoRecord, identity
from torch2xla.capture.records.planning import probe_for
from torch2xla.capture.records.probe import Change, Probe, readable
from torch2xla.compiler.cache.key import Calls, calls_in, calls_key
from torch2xla.compiler.cache.reach import nested_code
from torch2xla.graph import serialize
from torch2xla.options import Options
from torch2xla.runtime.overlap import shares_memory
from torch2xla.runtime.sizes import seen
from torch2xla.runtime.weights.declaring import Inputs

_serial_numbers = itertools.count()
# It is reached with no attribute, so no code of the user's runs.
_PLAIN_ARGUMENT = re.compile(r"L(\[('\w+'|\d+)\])+")


class Graph(NamedTuple):
    """A frame's one graph."""

    name: str
    sources: list[frames.Source]
    sizes: seen.InputSizes
    # The functions that it calls whole, which a user may have patched at any depth.
    calls: list[Any]
    relink: Any
    digest: str | None

    @classmethod
    def of(cls, module: fx.GraphModule, sizes: seen.InputSizes, linked: Linked) -> Graph:
        sources, calls = frames.input_sources(module), calls_in(module)
        return cls(frames.graph_name(module), sources, sizes, calls, linked.relink, linked.digest)


class Stored(NamedTuple):
    # The globals that Dynamo made for the frame. Each load gives them new names.
    names: list[str]
    data: bytes
    # For some of the call's tensors, the source and the sizes that are fixed.
    shapes: list[tuple[str, list[int | None]]]

    def other_shape(self, frame: Any) -> Change | None:
        """Tells most records that are for other sizes, without the time to load them."""
        for source, sizes in self.shapes:
            with suppress(Exception):  # which the probe will explain
                shape = eval(source, {"L": frame.f_locals}).shape
                if any(size not in (None, n) for size, n in zip(sizes, shape, strict=True)):
                    return Change(f"the shape of {readable(source)} has changed", True)
        return None

    def load(self) -> Record:
        number = next(_serial_numbers)
        fresh = [f"{name}_record_{number}" for name in self.names]
        record: Record = serialize.loads(self.data, fresh)
        for old, new in zip(self.names, fresh, strict=True):
            conditions = record.guards.conditions
            conditions[:] = [text.replace(repr(old), repr(new)) for text in conditions]
        return record


@dataclass
class Record:
    probe: Probe
    guards: frames.Guards
    # Dynamo's bytecode for the frame, which calls the graph and replays the side effects.
    code: CodeType
    # By their names as globals: modules that Dynamo leaves there, and what goes with the code.
    imported: dict[str, str]
    modules: dict[str, str]
    resumptions: dict[str, frames.Resumption]
    builtins: list[str]
    graph: Graph | None
    calls: Calls
    has_inlined_subclass: bool
    sizes_learnt: dict[str, Any]

    def match(self, frame: Any) -> Match | Change:
        try:
            modules = {name: _module(path) for name, path in (self.imported | self.modules).items()}
        except ImportError as error:
            return Change(f"{error.name} is not imported")
        found = modules | dict.fromkeys(self.builtins, frame.f_builtins)
        scope, values = frames.scope_for(frame, found), list[Any]()
        if change := self.probe.change(scope, values):
            return change
        for condition in self.guards.conditions:
            if not eval(condition, scope):
                return Change(f"{readable(condition)} does not hold", is_of_inputs=True)
        if self.graph is None:
            return Match(self, Inputs([], [], scope))
        by_name = {r.source.name: value for r, value in zip(self.probe.reads, values, strict=True)}
        sources = [source.name for source in self.graph.sources]
        inputs = Inputs([by_name[source] for source in sources], sources, scope)
        if shares_memory(inputs.values):
            return Change("two of its tensors share memory", is_of_inputs=True)
        for name in self.calls.imports:
            _module(name)
        if calls_key(self.graph.calls) != self.calls:
            return Change("a function of torch's has been patched")
        return Match(self, inputs)

    def meaning(self) -> Any:
        """Enough to tell two traces of different code apart."""
        constants = {repr(identity(c)) for c in self.code.co_consts if type(c) is not CodeType}
        if self.graph is None:
            return constants
        return constants, self.graph.digest, [readable(s.name) for s in self.graph.sources]


class Match(NamedTuple):
    """A record that holds for a frame."""

    record: Record
    inputs: Inputs

    def install(self, frame: Any, frame_state: Any, options: Options) -> Any:
        record, found = self.record, self.inputs.scope["G"]
        own = {
            name: found[name] for name in (*record.modules, *record.builtins, *record.probe.aliases)
        }
        own |= {name: rest.as_global(frame) for name, rest in record.resumptions.items()}
        if graph := record.graph:
            seen.note(options, frame.f_code, graph.sizes)
            run = graph.relink(self.inputs, options)
            own[graph.name] = frames.as_graph_global(run, record.has_inlined_subclass)
        frame.f_globals.update({name: found[name] for name in record.imported})
        held = (c.find(frame) if type(c) is _GlobalsOf else c for c in record.code.co_consts)
        code = record.code.replace(co_consts=tuple(held))
        return frames.install(frame, frame_state, code, record.guards, own)


class _GlobalsOf(NamedTuple):
    """Stands for a constant with which the bytecode makes a function. None is the frame's."""

    module: str | None

    @classmethod
    def marker(cls, constant: Any, frame: Any) -> Any:
        if constant is frame.f_globals:
            return cls(None)
        name = constant.get("__name__") if type(constant) is dict else None
        return (
            cls(name) if name in sys.modules and vars(sys.modules[name]) is constant else constant
        )

    def find(self, frame: Any) -> dict[str, Any]:
        return vars(_module(self.module)) if self.module else frame.f_globals


def _module(name: str) -> ModuleType:
    """A record may be from another program, so it imports no package that this one has not."""
    package = name.partition(".")[0]
    if package not in sys.modules and package not in sys.stdlib_module_names:
        raise ImportError(name=name)
    return sys.modules.get(name) or importlib.import_module(name)


def make(frame: Any, trace: frames.Trace, code: CodeType, graph: Graph | None) -> Stored:
    """Raises NoRecord unless all that went into `code` and `graph` is understood."""
    if graph and isinstance(graph.relink, str):
        raise NoRecord(graph.relink)
    if trace.is_specialized:
        raise NoRecord("a size is marked with specialize_on")
    code = code.replace(co_consts=tuple(_GlobalsOf.marker(c, frame) for c in code.co_consts))
    for constant in _constants(code):
        if not _is_lasting(constant):
            raise NoRecord(f"Dynamo's bytecode holds a {type(constant).__name__}")
    modules, resumptions, builtins, unnamed = {}, {}, [], {}
    for name, value in trace.installed.items():
        whole, rest = frames.resumed_by(value) or (None, None)
        if rest and whole is frames.resumed(frame.f_code)[0]:
            resumptions[name] = rest
        elif isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            modules[name] = value.__name__
        elif value is frame.f_builtins:
            builtins.append(name)
        elif not (graph and name == graph.name):
            unnamed[name] = value
    guards, scope = trace.guards(), frames.scope_for(frame, {})
    probe = probe_for(trace, guards, graph.sources if graph else (), unnamed, scope)
    probe.take(scope, trace.code, code.co_consts)
    if (calls := calls_key(graph.calls if graph else ())) is None:
        raise NoRecord("its graph calls a function of yours whole")
    record = Record(
        *(probe, guards, code, trace.imported, modules, resumptions, builtins, graph, calls),
        *(trace.has_inlined_subclass, frames.sizes_learnt(frame)),
    )
    names = list(trace.installed)
    given = (s for s in guards.layouts if _PLAIN_ARGUMENT.fullmatch(s.name))
    shapes = [(source.name, guards.layouts[source]["size"]) for source in given]
    return Stored(names, serialize.dumps(record, names), shapes[:16] + shapes[-16:])


def _constants(code: CodeType) -> Iterator[Any]:
    return (constant for part in nested_code(code) for constant in part.co_consts)


def _is_lasting(value: Any) -> bool:
    """Whether a pickle gives it back, or a copy that nothing could tell from it."""
    if type(value) in (tuple, frozenset):
        return all(map(_is_lasting, value))
    if type(value) is slice:
        return _is_lasting((value.start, value.stop, value.step))
    is_named = isinstance(value, (type, FunctionType, enum.Enum, _torch.OpOverload))
    return is_named or type(value) in (*LITERALS, CodeType, BuiltinFunctionType, _GlobalsOf)
