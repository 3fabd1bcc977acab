"""Decides what a frame's probe has to read, from what Dynamo guarded and read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from types import FunctionType, MethodType
from typing import Any

from torch2xla._compat._torch import frames
from torch2xla._compat._torch.frames import Source
from torch2xla.capture.records import environment
from torch2xla.capture.records.descriptions import (
    NoRecord,
    code_digest,
    words_in,
)
from torch2xla.capture.records.probe import ASKED, Probe, Read, readable

# What a probe notes of every value settles these guards.
_IMPLIED = {
    *("TYPE_MATCH", "NOT_NONE_MATCH", "WEAKREF_ALIVE", "DUPLICATE_INPUT", "SEQUENCE_LENGTH"),
    *("DICT_CONTAINS", "DICT_NOT_CONTAINS", "DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"),
    *("SET_CONTAINS", "SET_NOT_CONTAINS", "NOT_PRESENT_IN_GENERIC_DICT"),
    "EMPTY_NN_MODULE_HOOKS_DICT",
}
# These have no source. A record's key covers them, but for the conditions on sizes.
_AMBIENT = {
    *("GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "DEFAULT_DEVICE", "FX_ANNOTATION"),
    *("TORCH_FUNCTION_STATE", "AUTOGRAD_SAVED_TENSORS_HOOKS", "FUNCTORCH_STACK_MATCH"),
    *("DUAL_LEVEL", "SHAPE_ENV"),
}


def probe_for(
    trace: frames.Trace,
    guards: frames.Guards,
    inputs: Sequence[Source],
    unnamed: Mapping[str, Any],
    scope: dict[str, Any],
) -> Probe:
    """It has yet to `take` its facts. `unnamed` are globals of Dynamo's to find a way to."""
    asked: dict[str, dict[str, tuple[str, dict[str, Any]]]] = defaultdict(dict)
    wanted = []
    for kind, source, keywords in guards.checks:
        if kind in ASKED and (kind != "TENSOR_MATCH" or source in guards.layouts):
            keywords = guards.layouts[source] if kind == "TENSOR_MATCH" else keywords
            asked[source.name][f"{kind}{keywords}"] = kind, keywords
        elif kind not in _IMPLIED and kind not in _AMBIENT:
            raise NoRecord(f"Dynamo has a guard of the kind {kind} on {readable(source.name)}")
        if kind not in _AMBIENT:
            wanted += [source, *(v for v in keywords.values() if isinstance(v, Source))]
    wanted += trace.read()
    sizes = [source for source in inputs if source.name not in asked]
    symbolic = {source.name for source in (*trace.symbolic, *sizes)}

    plan = _Plan(asked, symbolic, unnamed, scope)
    # The arguments come first, since they differ most often.
    plan.add_all(sorted([*wanted, *inputs], key=lambda source: "._" in source.name))
    code = trace.code
    pairs = zip(plan.reads, plan.values, strict=True)
    variables = environment.variables_named(code, [(r.source.name, v) for r, v in pairs])
    return Probe(
        plan.reads, plan.aliases, frozenset(map(code_digest, code)), words_in(code), variables
    )


class _Plan:
    """Puts sources in an order in which each can be read from those before it."""

    def __init__(
        self,
        asked: Mapping[str, Mapping[str, Any]],
        symbolic: Set[str],
        unnamed: Mapping[str, Any],
        scope: dict[str, Any],
    ) -> None:
        self._asked, self._symbolic, self._scope = asked, symbolic, scope
        self._unnamed = dict(unnamed)
        self._positions: dict[str, int] = {}
        self.reads: list[Read] = []
        self.values: list[Any] = []
        self.aliases: dict[str, int] = {}

    def add_all(self, sources: Sequence[Source]) -> None:
        while True:
            sources = [source for source in sources if self._add(source) is None]
            if not self._unnamed:
                return
            routes = ((name, self._route_to(value)) for name, value in self._unnamed.items())
            name, route = next((pair for pair in routes if pair[1]), (None, None))
            if name is None or route is None:
                raise NoRecord(f"Dynamo keeps an object of this process as {min(self._unnamed)}")
            del self._unnamed[name]
            self.aliases[name] = self._add(route)  # type: ignore[assignment]

    def _add(self, source: Source) -> int | None:
        """Its position, or None if it has to wait for one of the unnamed globals."""
        if not frames.is_readable(source):
            raise NoRecord(f"Dynamo read a value of the kind {type(source).__name__}")
        if (name := source.name) in self._positions:
            return self._positions[name]
        earlier = frames.base_of(source)
        base = self._add(earlier) if earlier else None
        if (earlier and base is None) or frames.global_name(source) in self._unnamed:
            return None
        if name not in self._positions:  # some sources only label their base
            self._positions[name] = len(self.reads)
            self.values.append(frames.read(source, base is None or self.values[base], self._scope))
            asked = list(self._asked.get(name, {}).values())
            is_symbolic, is_skipped = name in self._symbolic, frames.is_never_guarded(source)
            self.reads.append(Read(source, base, asked, is_symbolic, is_skipped))
        return self._positions[name]

    def _route_to(self, wanted: Any) -> Source | None:
        """To a tensor's class, or to the globals of a function from no imported module."""
        for read, value in zip(self.reads, self.values, strict=True):
            if value is wanted:
                return read.source
            if type(value) is wanted:
                return frames.class_of(read.source)
            if type(value) in (FunctionType, MethodType) and value.__globals__ is wanted:
                return frames.attribute(read.source, "__globals__")
            is_class = isinstance(value, type)
            for name, member in vars(value if is_class else type(value)).items():
                if type(member) is FunctionType and member.__globals__ is wanted:
                    owner = read.source if is_class else frames.class_of(read.source)
                    return frames.attribute(owner, name, "__globals__")
        return None
