"""Forked children, in which XLA's threads no longer exist."""

from __future__ import annotations

import os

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
