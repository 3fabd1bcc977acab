"""Reads again all that Dynamo read for a frame, and finds whether any of it has changed.

Dynamo's own guards hold addresses, and leave out what seldom changes within a process. A probe
holds descriptions, and also covers what was read with no guard or was looked for and not found.
"""

from __future__ import annotations

import os
import re
import sys
from abc import ABCMeta
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from types import CodeType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch2xla._compat._torch import frames
from torch2xla._compat._torch.frames import Source
from torch2xla.capture.records import environment
from torch2xla.capture.records.descriptions import (
    LITERALS,
    Definitions,
    NoRecord,
    attributes,
    digest,
    fills_as_used,
    identity,
)
from torch2xla.compiler.cache.coverage import TORCH_AND_OURS
from torch2xla.compiler.cache.reach import nested_code


def _tensor(tensor: Tensor, size: list[Any], stride: list[Any]) -> Any:
    live, traced = (*tensor.shape, *tensor.stride()), (*size, *stride)
    layout = [None if t is None else n for n, t in zip(live, traced, strict=True)]
    offset = None if None in traced else tensor.storage_offset()
    return frames.tensor_facts(tensor), layout, offset


def _subclass_state(tensor: Any) -> Any:
    if " at 0x" in (text := repr(tensor.__tensor_flatten__()[1])):
        raise NoRecord(f"a {type(tensor).__name__} holds an object with no lasting identity")
    return text


def _strictly(value: Any, recompile_hint: str = "") -> Any:
    return identity(value, is_strict=True)


# For each kind of guard, what it compares beyond the `_outside` of a value.
ASKED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH"), _strictly),
    **dict.fromkeys(("ID_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH"), _strictly),
    **dict.fromkeys(("CLOSURE_MATCH", "FUNCTION_MATCH"), _strictly),
    "HASATTR": lambda value, attr: hasattr(value, attr),
    "TENSOR_MATCH": _tensor,
    "TENSOR_SUBCLASS_METADATA_MATCH": _subclass_state,
    "DISPATCH_KEY_SET_MATCH": lambda keys: keys.raw_repr(),
    "NO_TANGENT_MATCH": lambda x: torch.autograd.forward_ad.unpack_dual(x).tangent is None,
    "ORDERED_DICT_KEYS_MATCH": lambda value: identity(list(value)),
    "ORDERED_DICT_ORDER_MATCH": lambda value: identity(list(value)),
}
_ADDRESSES = range(2**32, 2**57)
_STANDARD_LIBRARY = re.compile(
    f"<frozen |{re.escape(os.path.dirname(os.__file__))}/(?!site-|dist-)"
)


class Read(NamedTuple):
    source: Source
    # The position of the read that this one starts from.
    base: int | None
    asked: list[tuple[str, dict[str, Any]]]
    # A number that the graph takes as an input may have any value.
    is_symbolic: bool
    is_never_guarded: bool


class Change(NamedTuple):
    # A clause, such as "model.scale has changed".
    what: str
    # Whether the record is only for other inputs, and so may well serve a later call.
    is_of_inputs: bool = False


@dataclass
class Probe:
    reads: list[Read]
    # For a global of Dynamo's own that holds one of the values read, that value's position.
    aliases: dict[str, int]
    traced: frozenset[bytes]
    words: frozenset[str]
    # The only environment variables that the code can ask for, where it shows them.
    variables: Set[bytes] | None
    # Digests, since a value may be a secret and a cache folder may be shipped.
    facts: list[bytes] = field(default_factory=list)
    # For each namespace among the reads, those of the `words` that it had.
    names: dict[int | None, Set[Any]] = field(default_factory=dict)
    definitions: list[tuple[str, bytes]] = field(default_factory=list)

    def take(
        self, scope: dict[str, Any], code: Sequence[CodeType], constants: Sequence[Any]
    ) -> None:
        """Notes the values of now. Raises if that would not cover all the `code` that ran.

        The `constants` are those of the bytecode that Dynamo made of it.
        """
        values: list[Any] = []
        self.facts = list(map(digest, self._facts(scope, values)))
        self.names = dict(self._namespaces(scope, values))
        definitions = self._definitions(values)
        self.definitions = list(_digests(definitions, values))
        covered = {id(part) for own in (code[0], *definitions.code) for part in nested_code(own)}
        per_process = _per_process(values, constants)
        for part in code:
            file = part.co_filename
            if id(part) not in covered and not file.startswith(frames.DYNAMOS_OWN_CODE):
                raise NoRecord(f"nothing shows how it reaches {part.co_qualname} in {file}")
            is_fixed = file.startswith(TORCH_AND_OURS) or _STANDARD_LIBRARY.match(file)
            if not is_fixed and (used := per_process.intersection(part.co_names)):
                raise NoRecord(f"{part.co_qualname} in {file} uses {min(used)}")

    def change(self, scope: dict[str, Any], values: list[Any]) -> Change | None:
        """The first one. If there is none, `values` then has what each read gave."""
        live = self._facts(scope, values)
        for read, fact in zip(self.reads, self.facts, strict=True):
            try:
                is_same = digest(next(live)) == fact
            except Exception:
                is_same = False
            if not is_same:
                is_tensor = any(kind == "TENSOR_MATCH" for kind, _ in read.asked)
                return Change(f"{readable(read.source.name)} has changed", is_tensor)
        for position, names in self._namespaces(scope, values):
            if new := names - self.names[position]:
                return Change(f"{min(map(os.fsdecode, new))} did not exist before")
        try:
            digests = _digests(self._definitions(values), values)
            pairs = zip(self.definitions, digests, strict=True)
            changes = (Change(f"{known[0]} has changed") for known, now in pairs if known != now)
            return next(changes, None)
        except NoRecord as error:
            return Change(str(error))

    def _facts(self, scope: dict[str, Any], values: list[Any]) -> Iterator[Any]:
        """One at a time, so that a value's class is checked before anything is read from it."""
        firsts: dict[int, int] = {}
        named = defaultdict(list)
        for name, position in self.aliases.items():
            named[position].append(name)
        for position, read in enumerate(self.reads):
            value = frames.read(read.source, read.base is None or values[read.base], scope)
            values.append(value)
            if position in named:
                scope["G"].update(dict.fromkeys(named[position], value))
            kind = type(value)
            if kind in LITERALS:
                yield kind.__name__ if read.is_symbolic and not read.asked else repr(value)
                continue
            first = None if kind in (tuple, MethodType) else firsts.setdefault(id(value), position)
            outside = first if first not in (None, position) else _outside(value)
            asked = [ASKED[name](value, **keywords) for name, keywords in read.asked]
            yield kind.__qualname__, outside, asked

    def _namespaces(self, scope: dict[str, Any], values: list[Any]) -> Iterator[Any]:
        """These gain names all the time, so only a name that the code may have missed counts."""
        yield None, self.words & scope["G"].keys()
        for position, value in enumerate(values):
            if issubclass(type(value), ModuleType):
                yield position, set() if fills_as_used(value) else self.words & vars(value).keys()
            elif value is sys.modules or _is_globals(value):
                yield position, self.words & value.keys()
            elif value is os.environ or value is environment.VARIABLES:
                yield (
                    position,
                    set(environment.VARIABLES) & (self.variables or environment.VARIABLES.keys()),
                )

    def _definitions(self, values: list[Any]) -> Definitions:
        guarded = (
            v for read, v in zip(self.reads, values, strict=True) if not read.is_never_guarded
        )
        definitions = Definitions(self.traced, self.words, set(map(id, guarded)))
        for read, value in zip(self.reads, values, strict=True):
            is_code = callable(value) and not isinstance(value, torch.nn.Module)
            is_unseen = read.is_never_guarded and not isinstance(value, ModuleType)
            definitions.add(value if is_code or is_unseen else type(value))
        return definitions


def _is_globals(value: Any) -> bool:
    return type(value) is dict and ("__builtins__" in value or "__build_class__" in value)


def _outside(value: Any) -> Any:
    """What Dynamo can learn of a value without a source for any part of it."""
    kind = type(value)
    if value is sys.modules or value is environment.VARIABLES or _is_globals(value):
        return None
    if issubclass(kind, ModuleType):
        return identity(value)
    keys: Any = None
    if issubclass(kind, dict):
        keys = list(map(identity, dict.keys(value)))
    elif kind is MappingProxyType:
        keys = list(map(identity, value))
    elif issubclass(kind, (tuple, list, deque)):
        keys = len(value)
    elif issubclass(kind, (set, frozenset)):
        keys = identity(set(value))
    elif issubclass(kind, torch.nn.Module):
        keys = [list(vars(value).get(name, ())) for name in ("_modules", "_parameters", "_buffers")]
    elif callable(value):
        return identity(value), environment.answer(value)
    return keys, list(attributes(value))


def _digests(definitions: Definitions, values: list[Any]) -> Iterator[tuple[str, bytes]]:
    yield from definitions.digests()
    # `register` changes what `isinstance` says, and leaves no mark on either class.
    kinds = dict.fromkeys(v if isinstance(v, type) else type(v) for v in values)
    abstract = [v for v in kinds if type(v) is ABCMeta]
    table = [[issubclass(kind, base) for kind in kinds] for base in abstract]
    yield "the classes that an abstract class has registered", digest(table)


def _per_process(values: list[Any], constants: Sequence[Any]) -> set[str]:
    """The functions whose results Dynamo has built in, and another process would not repeat."""
    found = {"comptime", *(v.__name__ for v in values if v is id or v is hash)}
    # An `id` does no harm if it neither comes into the frame nor leaves it.
    held = (v if isinstance(v, (dict, set, tuple, list)) else [v] for v in (*values, *constants))
    numbers = {n for v in held for n in v if type(n) is int}
    if numbers.isdisjoint(map(id, values)) and not any(n in _ADDRESSES for n in numbers):
        found.discard("id")
    return found


def readable(source: str) -> str:
    """One of Dynamo's expressions, closer to how the user would write it."""
    source = re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", source)
    source = re.sub(r"G\['___?(builtins_dict|unnamed_scope)\w*'\]\['(\w+)'\]", r"\2", source)
    source = re.sub(r"[LG]\['(?:__import_)?(\w+)'\]", r"\1", source)
    return re.sub(r"\bcallee\b", "model", source).replace("_dot_", ".")
