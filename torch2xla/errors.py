"""The package's errors. Each says what happened, where in the user's code, and what to do."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from inspect import get_annotations
from typing import Any, Self

from torch2xla._compat._torch import ShortenTraceback, dynamo_config, skip_code

_LIBRARY_FOLDERS = tuple(
    folder + os.sep
    for name in ("torch2xla", "torch", "jax", "flax")
    for folder in getattr(find_spec(name), "submodule_search_locations", ())
)
_FRAME = re.compile(r'File "(.+?)", line (\d+), in (\S+)\n(?!\s*File ")(.*)')


class Error(ShortenTraceback):
    """Base of everything torch2xla raises for its own reasons.

    Its own base makes Dynamo pass it on unwrapped, and ask it which frames to show.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args, first_useful_frame=None)
        self._message = super().__str__()

    def __str__(self) -> str:
        return self._message  # without the hints for its own developers that Dynamo adds to args

    def __reduce__(self) -> tuple[Any, ...]:
        # Dynamo hangs its whole tracing state on an error that passes through it.
        own = get_annotations(type(self))
        return type(self), (self._message,), {k: v for k, v in vars(self).items() if k in own}

    def remove_dynamo_frames(self) -> Self:
        return self if dynamo_config.verbose else self.with_traceback(None)


# Dynamo calls it while it is still compiling every frame that starts.
skip_code(Error.remove_dynamo_frames.__code__)


class OptionError(Error, ValueError):
    """An option is unknown, or has a value that it cannot take."""


class UnsupportedError(Error):
    """Part of a program cannot run on XLA."""


class CompileError(Error):
    """Lowering or XLA compilation failed."""

    # The traced op that is to blame, if one is known, and what went wrong with it.
    op: str | None = None
    reason: str = ""


class FallbackWarning(UserWarning):
    """Work ran in PyTorch in place of XLA."""


def explain(cause: str, where: str | None, remedy: str) -> str:
    return "\n".join(filter(None, [cause, where and f"  at {where}", remedy]))


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:300]}"


def user_line(stack_trace: str | None = None) -> str | None:
    """The innermost line outside the libraries: of a traced stack, or else of the live one."""
    last_resort = None
    for path, number, function, code in _frames(stack_trace or ""):
        line = f"{path}:{number} in {function}: {code.strip()}".rstrip(": ")
        if path == "<string>":  # `python -c`, but also what a library or a dataclass generates
            last_resort = last_resort or (None if function == "__init__" else line)
        elif _is_users(path):
            return line
    return last_resort


def _frames(stack_trace: str) -> Iterator[tuple[Any, ...]]:
    yield from reversed(_FRAME.findall(stack_trace))
    for frame in reversed(traceback.extract_stack()):
        yield frame.filename, frame.lineno, frame.name, frame.line or ""


def _is_users(path: str) -> bool:
    generated = path.startswith("<") and not path.startswith(("<stdin", "<ipython"))
    return not (generated or path.startswith(_LIBRARY_FOLDERS) or path.endswith("contextlib.py"))
