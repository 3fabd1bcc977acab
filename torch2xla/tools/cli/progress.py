"""Shows on stderr that a long step is still going."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch2xla._support.waiting import ticking


@contextmanager
def progress(label: str) -> Iterator[None]:
    start = time.perf_counter()

    def show(text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)

    show(f"{label} ")
    try:
        with ticking(lambda: show("."), 1):
            yield
    finally:
        show(f" {time.perf_counter() - start:.1f} s\n")
