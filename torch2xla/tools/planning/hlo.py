"""Counts what a compiled GPU program launches, from XLA's text of it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from torch2xla.converters.attention import forms

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
# A shape has capitals before a bracket, as in a memory space, and never a space and a lower case.
_OPCODE = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_CALLED = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)")
_SCOPE = re.compile(rf"({forms.SCOPE}\w+?)_(\d+)\b")

_CONTROL_FLOW = {"while", "conditional", "call", "async-start"}
_COLLECTIVES = {"all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute"}
_FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"),
    *("opt-barrier", "add-dependency", "partition-id", "replica-id"),
}


class Launches:
    """The body of a loop counts once."""

    def __init__(self, text: str) -> None:
        found = _COMPUTATION.findall(text)
        self._bodies = {name: body for _, name, body in found}
        opcodes = Counter(self._opcodes(next(name for is_entry, name, _ in found if is_entry)))
        self.collectives = {name: opcodes.pop(name) for name in sorted(_COLLECTIVES & {*opcodes})}
        self.kernels = opcodes.total()
        scopes = (scope.removeprefix(forms.SCOPE) for scope, _ in set(_SCOPE.findall(text)))
        self.attention = dict(sorted(Counter(scopes).items()))

    def _opcodes(self, computation: str) -> Iterator[str]:
        for line in self._bodies[computation].splitlines():
            match = _OPCODE.search(line)
            if match is None or match[1] in _FREE or match[1].endswith(("-done", "-update")):
                continue
            if match[1] not in _CONTROL_FLOW:
                yield match[1].removesuffix("-start")
                continue
            for names in _CALLED.findall(line.partition(", metadata=")[0]):
                for name in re.findall(r"[\w.-]+", names):
                    yield from self._opcodes(name)
