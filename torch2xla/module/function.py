"""A wrapped function, or any other callable that is not a module."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from torch2xla.capture.dynamo.compiler import Compiler, call
from torch2xla.capture.dynamo.settings import Settings


class WrappedFunction:
    def __init__(self, function: Callable[..., Any], compiler: Compiler) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._compiler = compiler
        self._entry = compiler.entry(call, WrappedFunction)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._entry(self.__wrapped__, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"torch2xla.wrap({self.__wrapped__!r})"

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name  # used as a decorator, so the function itself has no name to go by
        return restore_function, (self.__wrapped__, self._compiler.settings.to_plain())


def restore_function(function: Callable[..., Any], stored: dict[str, Any]) -> WrappedFunction:
    """Pickles name this function, so it must keep its place and its parameters."""
    return WrappedFunction(function, Compiler(Settings.from_plain(stored)))
