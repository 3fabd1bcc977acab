"""Counts the time that callers wait for tracing and compiling, and shows a long wait."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from torch2xla._support import counters

SILENT_SECONDS = 2.0
# Waits that follow each other this closely, as a trace and its compile do, are one to the user.
_SAME_WAIT_SECONDS = 0.5

# The cursor goes back to where it was, without wrapping, so a half-printed line stays whole.
_ON_TERMINAL = "\x1b7\x1b[?7l{}\x1b[K\x1b[?7h\x1b8"
_IN_NOTEBOOK = "\r{:<100}\r"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.activities: list[str] = []
        self.began = self.ended = -float("inf")


_thread = _Thread()


@contextmanager
def waiting(activity: str) -> Iterator[None]:
    """Blocks may nest. The outermost is counted, and the innermost is shown."""
    is_outermost = not _thread.activities
    with _counted_and_shown(activity) if is_outermost else nullcontext():
        _thread.activities.append(activity)
        try:
            yield
        finally:
            _thread.activities.pop()


@contextmanager
def _counted_and_shown(activity: str) -> Iterator[None]:
    start = time.perf_counter()
    if start - _thread.ended > _SAME_WAIT_SECONDS:
        _thread.began = start
    began, activities, form = _thread.began, _thread.activities, _form()
    is_shown = False

    def show() -> None:
        nonlocal is_shown
        if (seconds := time.perf_counter() - began) > SILENT_SECONDS:
            is_shown = True
            innermost = [activity, *activities][-1]
            _write(form.format(f" [torch2xla: {innermost}, {seconds:.0f} s]"))

    try:
        with ticking(show, 0.2) if form else nullcontext():
            yield
    finally:
        if is_shown:
            _write(form.format(""))
        _thread.ended = time.perf_counter()
        counters.count_waiting(_thread.ended - start)


def _form() -> str:
    """How to put a passing note on stderr. Empty for a pipe or a log."""
    if type(sys.stderr).__module__.startswith("ipykernel."):
        return _IN_NOTEBOOK
    is_open = not getattr(sys.stderr, "closed", True)
    is_terminal = is_open and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return _ON_TERMINAL if is_terminal else ""


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


@contextmanager
def ticking(tick: Callable[[], None], seconds: float) -> Iterator[None]:
    """Another thread calls `tick` at this interval while the block runs."""
    done = threading.Event()

    def keep_ticking() -> None:
        while not done.wait(seconds):
            tick()

    ticker = threading.Thread(target=keep_ticking, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
