"""What a trace takes from outside the program: environment variables, packages and settings."""

from __future__ import annotations

import dis
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

from torch2xla.capture.records.descriptions import digest, identity, is_package_test

VARIABLES: dict[Any, Any] = vars(os.environ)["_data"]
_DOORS = ("environ", "getenv")
_OS = os.getenv.__code__.co_filename
_PADDING = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG")
# Dynamo calls such a function of torch's, and takes the answer for a constant.
_QUESTION = re.compile(r"^_?(is|are|get|current|device_count)(_|$)|_(enabled|allowed|available)$")


def variables_named(code: Iterable[CodeType], read: Iterable[tuple[str, Any]]) -> set[bytes] | None:
    """The variables that the code asks for, or None unless it spells out each one's name.

    Dynamo has no guard on one that was not set. `read` has each value with its source's name.
    """
    for source, value in read:
        is_door = value is os.environ or value is os.getenv
        if value is os.environb or (is_door and not source.rstrip("']").endswith(_DOORS)):
            return None
    found = set()
    for part in code:
        words = (*part.co_names, *part.co_varnames, *part.co_freevars, *part.co_consts)
        if part.co_filename != _OS and any(word in _DOORS for word in words):
            steps = [step for step in dis.get_instructions(part) if step.opname not in _PADDING]
            found |= {_name(steps[i + 1 :]) for i, step in enumerate(steps) if _is_door(step)}
    return None if None in found else {os.fsencode(name) for name in found if name}


def _is_door(step: dis.Instruction) -> bool:
    names = step.argval if type(step.argval) is tuple else (step.argval,)
    return any(name in _DOORS for name in names)


def _name(steps: Sequence[dis.Instruction]) -> str | None:
    """Of `.get("NAME")`, `("NAME")` or `["NAME"]`, with or without a constant default."""
    name, *rest = steps[steps[0].argval == "get" :][:3]
    count = 1 + (bool(rest) and rest[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
    if name.opname != "LOAD_CONST" or type(name.argval) is not str or len(rest) < count:
        return None
    end = rest[count - 1]
    is_call = (end.opname, end.arg) == ("CALL", count)
    return name.argval if is_call or (end.opname, count) == ("BINARY_SUBSCR", 1) else None


def answer(function: Any) -> Any:
    """For a function that Dynamo calls itself, such as `torch.cuda.is_available`."""
    if function in (importlib.util.find_spec, importlib.metadata.version):
        return _installed()
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    is_question = package == "torch" and _QUESTION.search(getattr(function, "__name__", ""))
    if not (is_question or is_package_test(function)) or isinstance(function, type):
        return None
    try:
        return identity(function())
    except Exception:
        return _installed() if package == "transformers" else None


def _installed() -> bytes:
    folders = [os.listdir(path or ".") for path in sys.path if os.path.isdir(path or ".")]
    importable = re.compile(r"\w+(\.py|\..*so)?|.*-info").fullmatch
    return digest([sorted(set(filter(importable, names)) - {"__pycache__"}) for names in folders])
