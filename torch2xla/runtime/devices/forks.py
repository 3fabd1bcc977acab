"""Forked children, in which XLA's threads no longer exist, and Ctrl-C."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any

from torch2xla._compat import _jax
from torch2xla.errors import Error, explain, user_line

# JAX had started before this process was forked, so any call into it may hang.
is_forked_child = False


def _note_fork() -> None:
    global is_forked_child
    is_forked_child = is_forked_child or _jax_had_started


def _before_fork() -> None:
    global _jax_had_started
    _jax_had_started = is_forked_child or _jax.has_started()


_jax_had_started = False
os.register_at_fork(before=_before_fork, after_in_child=_note_fork)

FORK_REMEDY = 'Start workers with "spawn" or "forkserver", as in multiprocessing_context="spawn".'


def refuse_in_forked_child(action: str) -> None:
    if is_forked_child:
        cause = f"This process was forked after XLA started, so it cannot {action}."
        raise Error(explain(cause, user_line(), FORK_REMEDY))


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
