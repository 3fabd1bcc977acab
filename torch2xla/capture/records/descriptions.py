"""Describes values, functions and classes in a form that outlives the process.

Dynamo reads some things with no guard, since they seldom change while a process runs: a class's
methods and constants, and what a method encloses. Between two runs they change all the time. So
`Definitions` describes all that can be reached from a class or a function without a guarded read.
"""

from __future__ import annotations

import enum
import hashlib
import logging
import re
import sys
from collections.abc import Container, Iterable, Iterator, Set
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    UnionType,
)
from typing import Any

import numpy as np
import torch

from torch2xla._compat import _torch
from torch2xla._compat._torch.frames import DYNAMO_FOLDER
from torch2xla.compiler.cache import coverage
from torch2xla.compiler.cache.reach import names_in, nested_code

LITERALS = frozenset((*coverage.LITERALS, bytes, range, torch.Size, type(NotImplemented)))
_OPS = (_torch.OpOverload, _torch.OpOverloadPacket, _torch.HigherOrderOperator)
_KNOWN_BY_REPR = (
    *(*_OPS, *coverage.NATIVE_KINDS, GetSetDescriptorType, MemberDescriptorType),
    *(GenericAlias, UnionType, re.Pattern, np.generic, np.dtype, np.ufunc),
)
_DICTS = (dict, MappingProxyType)
# Python and torch add or fill these as a class is used, or number them in order of definition.
_INCIDENTAL = {
    *("__doc__", "__dict__", "__weakref__", "__slotnames__", "__annotations__", "_abc_impl"),
    "_autograd_function_id",
}
_NOT_OF_A_FUNCTION = ("__signature__", "_torchdynamo_wrapper_id", "__dynamo_disable")
# What Dynamo and we note on the user's objects.
_NOTES = ("_dynamo_", "_torch2xla", "_has_dynamo_")
# A wrapper's serial number, and the folder in which a notebook's process keeps its cells.
_PER_PROCESS = re.compile(r"(?<=^<torch2xla.wrap )\d+|(?<=/ipykernel_)\d+")
_IS_IMMUTABLE_CLASS = 1 << 8


class NoRecord(Exception):
    """Its message completes "It is traced in each process, because"."""


def digest(description: Any) -> bytes:
    return hashlib.sha256(repr(description).encode(errors="surrogatepass")).digest()[:16]


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def code_digest(code: CodeType) -> bytes:
    """It covers the code's place too, which messages quote and `generate` goes by."""
    place = _PER_PROCESS.sub("", code.co_filename), code.co_firstlineno, code.co_linetable
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    body = code.co_code, code.co_exceptiontable, list(map(identity, code.co_consts))
    return digest((place, names, counts, body))


def words_in(codes: Iterable[CodeType]) -> frozenset[str]:
    """The names that this code can look up, directly or through `getattr`."""
    parts = [part for code in codes for part in nested_code(code)]
    texts = (text for part in parts for text in part.co_consts if type(text) is str)
    return frozenset(filter(str.isidentifier, texts)).union(*(part.co_names for part in parts))


def is_assumed_constant(value: Any) -> bool:
    """Dynamo really calls such a function, so nothing shows what it reads."""
    return callable(value) and "_dynamo_marked_constant" in _own(value)


def is_package_test(function: Any) -> bool:
    """One of those by which a library asks what is installed."""
    homes = ("transformers.utils.import_utils", "torch._utils_internal")
    return is_assumed_constant(function) and function.__module__ in homes


def _own(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def attributes(value: Any) -> dict[str, Any]:
    """An object's own, found without running any code of its class."""
    return {name: item for name, item in _own(value).items() if not str(name).startswith(_NOTES)}


def identity(value: Any, is_strict: bool = False) -> Any:
    """A constant's value, or the name of a function, class or module.

    Of any other object it gives only the class. If that is not enough, ask for it strictly.
    """
    kind = type(value)
    if kind in LITERALS:
        return repr(value)
    if kind is FunctionType:
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
    if issubclass(kind, type):
        return class_name(value)
    if issubclass(kind, ModuleType):
        return attributes(value).get("__name__")
    if kind is CodeType:
        return code_digest(value)
    each = partial(identity, is_strict=is_strict)
    if issubclass(kind, (tuple, list)):
        return kind.__name__, list(map(each, _items(value)))
    if kind in (set, frozenset):
        return kind.__name__, sorted(map(repr, map(each, value)))
    if kind is slice:
        return "slice", each((value.start, value.stop, value.step))
    if issubclass(kind, enum.Enum):
        return class_name(kind), value._name_, each(value._value_)
    if kind in (MethodType, MethodWrapperType, BuiltinFunctionType):
        function = each(value.__func__) if kind is MethodType else value.__qualname__
        return function, getattr(value, "__module__", None), identity(value.__self__)
    if issubclass(kind, _KNOWN_BY_REPR) or kind.__module__ == "typing":
        return re.sub(" at 0x\\w+", "", repr(value))
    if hasattr(kind, "__members__"):  # an enum of pybind's
        return class_name(kind), int(value)
    if is_strict and not _is_known_by_class(value):
        raise NoRecord(f"Dynamo relied on a {kind.__name__}, which has no lasting identity")
    return class_name(kind)


def _items(value: Any) -> list[Any]:
    return list(tuple.__iter__(value) if isinstance(value, tuple) else list.__iter__(value))


def _is_known_by_class(value: Any) -> bool:
    """Dynamo compares these with `is`, and any other read of them has a source of its own."""
    kind = type(value)
    return (
        kind is object
        or issubclass(kind, (torch.nn.Module, logging.Logger, *_DICTS))
        or kind.__module__ in ("dataclasses", "functools", "_contextvars")
    )


class Definitions:
    """A digest for each function and class that can be reached from those that it is given."""

    def __init__(self, traced: Set[bytes], words: Set[str], read: Container[int]) -> None:
        """`traced` has the digests of the code that ran, and `words` the names in that code.

        `read` has the ids of the objects whose contents Dynamo reached through sources.
        """
        self._traced, self._words, self._read = traced, words, read
        self._numbers: dict[int, int] = {}
        self._scopes: dict[int, int] = {}
        self._open: set[int] = set()
        self._found: list[Any] = []
        self._given: list[Any] = []
        self.code: list[CodeType] = []

    def add(self, value: Any) -> None:
        self._given.append(self.describe(value))

    def digests(self) -> Iterator[tuple[str, bytes]]:
        for found in self._found:  # which grows meanwhile
            if type(found) is FunctionType:
                description = self._function(found)
            else:
                description = (self._class if isinstance(found, type) else self._module)(found)
            yield identity(found), digest(description)
        yield "which function or class one of its names stands for", digest(self._given)

    def describe(self, value: Any, is_inner: bool = False) -> Any:
        """An inner object is one that is held by another, and its attributes do not count."""
        kind = type(value)
        if kind in LITERALS:
            return repr(value)
        if is_assumed_constant(value) and not is_package_test(value):
            raise NoRecord(f"Dynamo takes the result of {value.__name__} for a constant")
        if kind is FunctionType or issubclass(kind, (type, ModuleType)):
            if (number := self._numbers.setdefault(id(value), len(self._found))) == len(
                self._found
            ):
                self._found.append(value)
            return number
        if id(value) in self._open:
            return ...
        self._open.add(id(value))
        try:
            return self.describe(kind), self._contents(value, is_inner)
        finally:
            self._open.remove(id(value))

    def _contents(self, value: Any, is_inner: bool) -> Any:
        kind, each = type(value), partial(self.describe, is_inner=is_inner)
        if kind is MethodType:
            return each(value.__func__), each(value.__self__)
        if issubclass(kind, (staticmethod, classmethod)):
            return each(value.__func__)
        if issubclass(kind, property):
            return each((value.fget, value.fset, value.fdel))
        if issubclass(kind, partial):
            return each((value.func, value.args, value.keywords))
        if issubclass(kind, tuple):
            return list(map(each, _items(value)))
        if id(value) in self._read and not callable(value):
            return None
        if issubclass(kind, list):
            return list(map(each, _items(value)))
        if issubclass(kind, _DICTS):
            pairs = value.items() if kind is MappingProxyType else dict.items(value)
            return [(each(key), each(item)) for key, item in list(pairs)]
        has_state = not issubclass(kind, (torch.nn.Module, torch.Tensor, logging.Logger, *_OPS))
        state = attributes(value) if has_state and not is_inner else {}
        return identity(value), [(name, self._unless_a_table(v)) for name, v in state.items()]

    def _unless_a_table(self, value: Any) -> Any:
        """Dynamo needs a source to look into a table that an object holds, and many such grow."""
        return None if issubclass(type(value), (list, dict, set)) else self.describe(value, True)

    def _function(self, function: FunctionType) -> Any:
        code, scope = code_digest(function.__code__), function.__globals__
        noted = {k: v for k, v in vars(function).items() if k not in _NOT_OF_A_FUNCTION}
        description = [code, identity(function), self.describe(noted, True)]
        if code not in self._traced:
            # Dynamo wraps a few functions, such as Module.__init__, and traces what is inside.
            is_dynamos = function.__code__.co_filename.startswith(DYNAMO_FOLDER)
            inner = [f for f in _enclosed(function) if type(f) is FunctionType and is_dynamos]
            return *description, self.describe(inner)
        self.code.append(function.__code__)
        is_imported = getattr(sys.modules.get(str(scope.get("__name__"))), "__dict__", 0) is scope
        held = [function.__defaults__, function.__kwdefaults__, *_enclosed(function)]
        number = self._scopes.setdefault(id(scope), len(self._scopes))
        # A global that Dynamo did not find, as for each builtin, has no source.
        names = names_in(function.__code__)
        found = sorted(n for n in names & scope.keys() if not isinstance(scope[n], ModuleType))
        place = is_imported, number, function.__name__, found
        return *description, place, list(map(self.describe, held))

    def _class(self, cls: type) -> Any:
        if cls.__flags__ & _IS_IMMUTABLE_CLASS:
            return class_name(cls)
        members = [pair for pair in list(vars(cls).items()) if pair[0] not in _INCIDENTAL]
        ancestors = list(map(self.describe, (type(cls), *cls.__mro__)))
        return class_name(cls), ancestors, [(name, self.describe(v)) for name, v in members]

    def _module(self, module: ModuleType) -> Any:
        """For one that code holds in a closure, say, and so reads with no source."""
        members, package = vars(module), str(identity(module)).partition(".")[0]
        named = () if fills_as_used(module) else sorted(self._words & members.keys() - _INCIDENTAL)

        def member(value: Any) -> Any:
            if package == "torch" and isinstance(value, type):
                return identity(value)  # tracing itself alters some
            is_standard = package in sys.stdlib_module_names
            return self._unless_a_table(value) if is_standard else self.describe(value, True)

        return identity(module), [(name, member(members[name])) for name in named]


def fills_as_used(module: ModuleType) -> bool:
    """`torch.ops` and its namespaces make an attribute when it is first asked for."""
    return type(module).__module__ == "torch._ops"


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield ...
