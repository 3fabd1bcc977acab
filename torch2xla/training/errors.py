"""The two ways in which a step can fail to become one program."""

from __future__ import annotations

from torch2xla.errors import UnsupportedError, explain, user_line


class CannotFuse(UnsupportedError):
    """The step is still possible in pieces. Raised before anything has changed."""


class UntraceableOptimizer(UnsupportedError):
    @classmethod
    def because(cls, optimizer: object, reason: str) -> UntraceableOptimizer:
        cause = f"train_step cannot trace {type(optimizer).__name__}: {reason}."
        remedy = (
            "Use an optimizer such as SGD or AdamW, or keep this one in an ordinary loop "
            "around torch2xla.wrap(model)."
        )
        return cls(explain(cause, user_line(), remedy))
