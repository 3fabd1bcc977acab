"""Points AOTAutograd's cache at a folder of ours, with a key that leaves Inductor out."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor.codecache import FxGraphCache, FxGraphHashDetails


class _GraphDetails(FxGraphHashDetails):
    """What a trace depends on. Inductor adds its own code and Triton's, which takes seconds."""

    def __init__(self, gm: Any, example_inputs: Any, *_: Any) -> None:
        self.gm, self.example_inputs = gm, example_inputs
        self.fills_empty_tensors = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
        self.cuda_device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        hints = getattr(FxGraphCache._get_shape_env(), "var_to_hint_override", {})
        self.size_hints = sorted((str(symbol), size) for symbol, size in hints.items())


class _Details(autograd_cache.AOTAutogradCacheDetails, _GraphDetails):
    """AOTAutograd's own part of the key, whose `super()` is then the class above."""


@contextmanager
def aot_cache(folder: Path) -> Iterator[None]:
    """Has AOTAutograd keep whole results in `folder`, the backward graph included.

    The caller's choice of folder must cover the versions, the processor and the default dtype.
    """
    # Not mock.patch.dict, which empties the whole environment for a moment under other threads.
    name = "TORCHINDUCTOR_CACHE_DIR"
    users, os.environ[name] = os.environ.get(name), str(folder)
    try:
        with (
            aot_config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
            mock.patch.object(autograd_cache, "AOTAutogradCacheDetails", _Details),
        ):
            yield
    finally:
        if users is None:
            del os.environ[name]
        else:
            os.environ[name] = users
