"""Dynamo's own records of what it traced, and other private torch names."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo import utils
from torch.utils import _pytree as pytree

__all__ = ["pytree"]


def traced_files() -> set[str]:
    """The source files behind the graph that is being compiled."""
    return {code.co_filename for code in utils.get_traced_code() or ()}


@contextmanager
def graph_breaks() -> Iterator[list[tuple[str, str]]]:
    """Yields a list that, after the block, holds each break's reason and formatted stack."""
    found: list[tuple[str, str]] = []
    known_breaks = len(utils.graph_break_reasons)
    known_frames = list(utils.get_compilation_metrics())
    yield found
    for record in utils.graph_break_reasons[known_breaks:]:
        found.append((record.reason, "".join(traceback.format_list(record.user_stack))))
    # A break that Dynamo cannot resume from, as in a loop, leaves its whole frame to Python.
    for frame in utils.get_compilation_metrics():
        if frame.fail_user_frame_filename and not any(frame is known for known in known_frames):
            line = frame.fail_user_frame_filename, frame.fail_user_frame_lineno
            stack = traceback.format_list([traceback.FrameSummary(*line, frame.co_name or "?")])
            found.append((frame.fail_reason or "", stack[0]))


def schema(op: Any) -> tuple[str, str]:
    """An op's qualified name and its signature, as torch.library.define takes them."""
    name, _, rest = str(op._schema).partition("(")
    return name, f"({rest}"
