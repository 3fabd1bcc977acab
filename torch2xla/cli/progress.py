"""Shows on stderr that a long step is still going."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def progress(label: str) -> Iterator[None]:
    start, done = time.perf_counter(), threading.Event()

    def show(text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)

    def tick() -> None:
        while not done.wait(1):
            show(".")

    show(f"{label} ")
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        show(f" {time.perf_counter() - start:.1f} s\n")
