"""The thread that compiles under background=True. It never holds up the end of the process."""

from __future__ import annotations

import atexit
import ctypes
import platform
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from torch2xla._compat._torch import dynamo

T = TypeVar("T")

# The first is the one in progress. A thread lives for as long as there are any.
_tasks: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
_lock = threading.Lock()


def submit(work: Callable[[], T]) -> Future[T]:
    """Python would wait at exit for all that a ThreadPoolExecutor was given."""
    future: Future[T] = Future()
    with _lock:
        _tasks.append((future, work))
        if len(_tasks) == 1:
            threading.Thread(target=_serve, name="torch2xla compiler", daemon=True).start()
    return future


def _serve() -> None:
    while True:
        future, work = _tasks[0]
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        with _lock:
            _tasks.popleft()
            if not _tasks:
                return


@atexit.register
def _abandon() -> None:
    """XLA cannot be interrupted, so the process has to end around a compile that goes on."""
    running = [future for future, _ in _tasks.copy() if not future.cancel()]
    if not running:
        return
    if platform.libc_ver()[0] != "glibc":
        wait(running)
        return
    dynamo.skip_cleanup_at_exit()
    libc = ctypes.CDLL(None)
    # Once Python has shut down, leave with its status before LLVM's globals are destroyed.
    libc.on_exit(libc._exit, None)
    # Python ends a thread that comes back meanwhile, and C++ would abort. It sleeps instead.
    ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"](libc.pause)
