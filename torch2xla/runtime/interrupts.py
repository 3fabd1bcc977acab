"""Keeps Ctrl-C from leaving state half updated."""

from __future__ import annotations

import signal
import threading
from typing import Any


class Commit:
    """A block in which, from `begin()` on, Ctrl-C waits for the end of the outermost such block.

    So state is either all updated or not at all, while a compile can still be interrupted.
    """

    # Only the main thread gets signals.
    _depth = 0
    _handler: Any = None
    _held: tuple[Any, ...] | None = None

    def __enter__(self) -> Commit:
        self._is_main = threading.current_thread() is threading.main_thread()
        Commit._depth += self._is_main
        return self

    def begin(self) -> None:
        if self._is_main and Commit._handler is None and callable(signal.getsignal(signal.SIGINT)):
            Commit._handler = signal.signal(signal.SIGINT, Commit._hold)

    def __exit__(self, *_: Any) -> None:
        Commit._depth -= self._is_main
        if not self._is_main or Commit._depth or Commit._handler is None:
            return
        handler, Commit._handler = Commit._handler, None
        signal.signal(signal.SIGINT, handler)
        held, Commit._held = Commit._held, None
        if held is not None:
            handler(*held)

    @staticmethod
    def _hold(*arguments: Any) -> None:
        Commit._held = arguments
