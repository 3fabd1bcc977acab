"""The processor's peak of float32 arithmetic, and how much of it a workload needs."""

from __future__ import annotations

import ctypes
import math
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

_ROUNDS = 4_000_000


def multiply_adds() -> Callable[[], float]:
    """A run of bare multiply-adds on torch's number of threads. It gives its operations."""
    from torch2xla.kernels.library import FLAGS, SOURCES

    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        flags = [*FLAGS, "-march=native", "-shared", "-fPIC", f"-I{SOURCES}"]
        subprocess.run(["c++", *flags, SOURCES / "tools/peak.cc", "-o", file.name], check=True)
        loop = ctypes.CDLL(file.name).multiply_adds
    loop.restype, threads = ctypes.c_double, torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)

    def one_thread(_: int) -> float:
        return loop(ctypes.c_int64(_ROUNDS), ctypes.c_float(0.5), ctypes.byref(ctypes.c_float()))

    return lambda: sum(pool.map(one_thread, range(threads)))


def operations(run: Callable[[], Any]) -> int:
    """In the products, convolutions and attentions of an eager run."""

    def attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
        return 4 * math.prod(query) * key[2]

    uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        run()
    return counter.get_total_flops()
