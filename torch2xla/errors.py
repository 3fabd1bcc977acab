"""The package's errors. Each says what happened, where in the user's code, and what to do."""

from __future__ import annotations

from typing import Any

from torch2xla._torch import ShortenTraceback


class Error(Exception):
    """Base of everything torch2xla raises for its own reasons."""


class OptionError(Error, ValueError):
    """An option is unknown, or has a value that it cannot take."""


class BackendOptionError(OptionError, ShortenTraceback):
    """An OptionError found while Dynamo compiles. This base keeps Dynamo from wrapping it."""

    def __init__(self, *args: Any) -> None:
        ShortenTraceback.__init__(self, *args, first_useful_frame=None)


class UnsupportedError(Error):
    """Part of a program cannot run on XLA."""


class CompileError(Error):
    """Lowering or XLA compilation failed."""


class FallbackWarning(UserWarning):
    """Work ran in PyTorch in place of XLA."""


def explain(cause: str, where: str | None, remedy: str) -> str:
    return "\n".join([cause, *([f"  at {where}"] if where else []), remedy])
