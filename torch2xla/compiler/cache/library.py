"""Gets the kernels' library, once for each process: from a cache folder, or by building it."""

from __future__ import annotations

import os
import threading
import warnings
from concurrent.futures import Future
from contextlib import nullcontext
from functools import cache

import torch

from torch2xla._support.waiting import waiting
from torch2xla.compiler.cache.folder import DiskCache
from torch2xla.compiler.cache.key import Key, library_key
from torch2xla.kernels import library
from torch2xla.kernels.library import Features
from torch2xla.options import Options

REMEDY = "Install g++ or clang++, or name another C++17 compiler in the environment variable CXX."

_lock = threading.Lock()
_given_up = threading.Event()
_code: Future[bytes] | None = None


def start(options: Options) -> Future[bytes]:
    """Begins on a thread of its own, so that a build runs beside tracing."""
    global _code
    with _lock:
        if _code is None:
            _code = Future()
            args = _code, DiskCache.open(options), library_key()
            threading.Thread(target=_obtain, args=args, name="torch2xla build", daemon=True).start()
        return _code


def _restart_in_child() -> None:
    """A forked process has no copy of the thread that was building."""
    global _code, _lock
    _code, _lock = _code if _code and _code.done() else None, threading.Lock()


os.register_at_fork(after_in_child=_restart_in_child)


def start_if_likely(options: Options) -> None:
    """For a caller that cannot yet see which device the programs will be for."""
    is_here = options.device is None and options.mesh is None and not torch.cuda.is_initialized()
    if options.kernels and is_here:
        start(options)


def is_building(options: Options) -> bool:
    disk = DiskCache.open(options)
    return not start(options).done() and not (disk and disk.has(library_key()))


def _obtain(result: Future[bytes], disk: DiskCache | None, key: Key) -> None:
    try:
        with disk.alone() if disk else nullcontext():
            if not (code := disk and disk.load(key)):
                code = library.build()
                if disk:
                    disk.store(key, code)
        result.set_result(code)
    except Exception as error:
        result.set_exception(error)


def load(options: Options) -> Features:
    """Raises an error that says why there is no library. Leaves a copy in this cache folder."""
    with waiting("building its CPU kernels"):
        code = start(options).result()
    if (disk := DiskCache.open(options)) and not disk.has(library_key()):
        disk.store(library_key(), code)
    with _lock:
        return _register(code)


_register = cache(library.register)


def features(options: Options) -> Features | None:
    """None if there is no library, of which the user hears once."""
    try:
        return load(options)
    except (OSError, ValueError) as error:
        if not _given_up.is_set():
            _given_up.set()
            cause = (
                f"torch2xla could not build its CPU kernels, and uses XLA's slower ones: {error}."
            )
            remedy = f"{REMEDY} Pass kernels=False to do without them."
            warnings.warn(f"{cause}\n{remedy}", stacklevel=1)
        return None


def is_given_up() -> bool:
    return _given_up.is_set()
