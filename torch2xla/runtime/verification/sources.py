"""Copies a user's function into a script, with the names that it uses."""

from __future__ import annotations

import ast
import dis
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch2xla

_INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), torch2xla.__path__[0])


class Sources:
    def __init__(self, saved: dict[str, Any]) -> None:
        # Statements for the script, which finds any other value in its dict `saved`.
        self.blocks: list[str] = []
        self._saved = saved
        self._bound: dict[str, Any] = {}

    def define(self, value: Any) -> str:
        """Adds what recreates the value, and returns its name."""
        name = f"converter_{len(self._bound)}"
        self._bind(name, value)
        return name

    def _bind(self, name: str, value: Any) -> None:
        if name in self._bound and self._bound[name] is value:
            return
        self._bound[name] = value
        if inspect.ismodule(value):
            self.blocks.append(f"import {value.__name__} as {name}")
        elif isinstance(value, FunctionType) and not _is_installed(value.__code__.co_filename):
            for used, its_value in _free_names(value):
                self._bind(used, its_value)
            self.blocks.append(_definition(name, value))
            for attribute in ("__defaults__", "__kwdefaults__"):
                if defaults := getattr(value, attribute):
                    self.blocks.append(f"{name}.{attribute} = {self._stored(defaults)}")
        elif home := _importable_from(value):
            self.blocks.append(f"from {home} import {value.__name__} as {name}")
        else:
            is_simple = type(value) in (bool, int, str, type(None))
            self.blocks.append(f"{name} = {repr(value) if is_simple else self._stored(value)}")

    def _stored(self, value: Any) -> str:
        key = f"value_{len(self._saved)}"
        self._saved[key] = value
        return f"saved[{key!r}]"


def _is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED)


def _importable_from(value: Any) -> str | None:
    home = sys.modules.get(getattr(value, "__module__", None) or "")
    if home is None or getattr(home, getattr(value, "__name__", ""), None) is not value:
        return None
    return home.__name__ if _is_installed(getattr(home, "__file__", None) or "") else None


def _free_names(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield from inspect.getclosurevars(function).nonlocals.items()
    for name in dict.fromkeys(_global_names(function.__code__)):
        if name in function.__globals__:
            yield name, function.__globals__[name]


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _definition(name: str, function: FunctionType) -> str:
    """Its source under another name, without the decorators, annotations and defaults."""
    code = function.__code__
    tree = ast.parse("".join(inspect.findsource(code)[0]))
    lines = [(line, column) for line, _, column, _ in code.co_positions() if line and column]

    def holds_code(node: Any) -> bool:
        if not isinstance(node, (ast.FunctionDef, ast.Lambda)):
            return False
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        span = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return first == code.co_firstlineno and all(span[0] <= at <= span[1] for at in lines[-1:])

    node: Any = [*filter(holds_code, ast.walk(tree))][-1]
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.Lambda):
        return f"{name} = {ast.unparse(node)}"
    node.name, node.decorator_list, node.returns = name, [], None
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(node)
