"""What the functions in a graph go on to call, since a user may have replaced any of it.

Dynamo records `F.multi_head_attention_forward` as one call. Which attention that runs is looked
up by name, and only when AOTAutograd traces it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from torch2xla._compat import _torch
from torch2xla.compiler.cache.coverage import LITERALS, NATIVE_KINDS, Uncovered

_FOLLOWED = ("torch", "torch2xla", "torchao")
# These make no tensors, so only what their functions enclose matters.
_OPAQUE = {*sys.stdlib_module_names, "numpy", "sympy", "typing_extensions", "jax", "torchgen"}
# Their callable objects are known by their attributes, unless those hold weights or arguments.
_OBJECTS = (*_FOLLOWED, "typing", "functools")
# vmap's first call sets these.
_FILLED_ON_USE = {"DECOMPOSITIONS_LOADED", "DECOMPOSITIONS_LOCK", "VMAP_DECOMPOSITIONS_LIB"}
_TENSOR_CLASSES = (Tensor, torch.nn.Parameter)
_PUBLIC = (torch, torch.nn.functional, torch.linalg, torch.special, torch.fft, *_TENSOR_CLASSES)


def reached(functions: Iterable[FunctionType], imports: set[str]) -> list[str]:
    """What each name that they can look up stands for. Raises if that is code of the user's.

    Of the modules that they import as they run, `imports` gets those that this could look into.
    """
    operators = [(k, v) for c in _TENSOR_CLASSES for k, v in vars(c).items() if k.startswith("__")]
    pending: list[tuple[str, Any]] = [("", function) for function in functions]
    pending += [(name, value) for name, value in operators if _is_foreign(value)]
    found, seen = set(), set()
    while pending:
        name, value = pending.pop()
        if hasattr(type(value), "__func__"):
            pending.append((name, value.__func__))
        elif isinstance(value, property):
            pending.append((name, value.fget))
        elif type(value) in LITERALS:
            found.add(f"{name}={value!r}")
        elif isinstance(value, _torch.OpOverloadPacket) and value.__name__ == name:
            pass  # torch.ops gains these as they are used
        elif callable(value):
            found.add(f"{name}={_identity(value)}")
            if id(value) not in seen:
                seen.add(id(value))
                pending += _looked_up(value, imports)
    return sorted(found)


def rules_of(subclass: type) -> Iterator[Any]:
    """A tensor subclass's methods, and what its tables hold for each op."""
    own = (vars(base).values() for base in subclass.__mro__ if base not in Tensor.__mro__)
    members = [member for values in own for member in values]
    for member in members:  # which grows meanwhile
        if type(member) is dict:
            members += member.values()
        else:
            yield getattr(member, "__func__", member)


def replaced() -> list[tuple[str, Any]]:
    """torch's public functions that are now the user's. Its decompositions call them too."""
    members = (member for space in _PUBLIC for member in list(vars(space).items()))
    return sorted((name, value.__code__.co_code) for name, value in members if _is_foreign(value))


def _is_foreign(value: Any) -> bool:
    return type(value) is FunctionType and not _is_known(_package(value))


def _is_known(package: str) -> bool:
    return package in _FOLLOWED or package in _OPAQUE


def _package(value: Any) -> str:
    if isinstance(value, FunctionType):  # whose `__module__` functools.wraps may have set
        module = value.__globals__.get("__name__")
    else:
        module = getattr(getattr(value, "__objclass__", value), "__module__", None)
    return str(module).partition(".")[0]


def _identity(value: Any) -> str:
    if isinstance(value, (_torch.OpOverload, _torch.OpOverloadPacket)):
        if _torch.is_fixed_op(value) or str(value).startswith(("torch2xla.", "torchao.")):
            return str(value)
    elif isinstance(value, FunctionType):
        if _is_known(_package(value)):
            return f"{value.__globals__['__name__']}.{value.__code__.co_qualname}"
    elif isinstance(value, NATIVE_KINDS):
        if _is_known(_package(value)) or not value.__name__:  # or a getter of pybind's
            return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    elif _package(type(value)) in _OBJECTS and not isinstance(value, (torch.nn.Module, partial)):
        return type(value).__qualname__
    raise Uncovered


def _looked_up(function: Any, imports: set[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(function, (*NATIVE_KINDS, _torch.OpOverload, _torch.OpOverloadPacket)):
        return
    if not isinstance(function, FunctionType):
        attributes = getattr(function, "__dict__", {}).items()
        yield from ((name, value) for name, value in attributes if value is not None)
        return
    code, scope = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents
    if _package(function) not in _FOLLOWED:
        return
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield from ((f"{code.co_name}.{i}", value) for i, value in enumerate(defaults))
    # Which object an attribute is read from is not known, so each name is tried on all of them.
    names = names_in(code) - _FILLED_ON_USE
    imported = [name for name in names if name.startswith("torch.") and name in sys.modules]
    imports.update(imported)
    spaces = [scope, *map(vars, (*_TENSOR_CLASSES, *map(sys.modules.__getitem__, imported)))]
    owners = set()
    for space in spaces:
        for name in names & space.keys():
            yield name, (value := space[name])
            if isinstance(value, (ModuleType, type)) and id(value) not in owners:
                owners.add(id(value))
                owner = value.__name__ if isinstance(value, ModuleType) else value.__module__
                if owner.partition(".")[0] not in _OPAQUE:
                    spaces.append(vars(value))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(code: CodeType) -> set[str]:
    return {name for part in nested_code(code) for name in part.co_names}
