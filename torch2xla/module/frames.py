"""What happens when a Python frame under a wrapper misses Dynamo's cache.

Dynamo's settings are changed here, where it compiles, so a call that hits the cache pays nothing.
"""

from __future__ import annotations

import os
from collections import Counter
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch

from torch2xla import _torch
from torch2xla.module import _private

# Graphs that one wrapper may keep for one function. Dynamo's default is eight for all users of it.
RECOMPILE_LIMIT = 64

_BUILT_IN_LAYERS = os.path.dirname(torch.nn.modules.__file__) + os.sep


class CompiledMeanwhile(BaseException):
    """Another thread compiled this entry point while we waited, so the call should start over."""


def tracing_settings(graphs_of_others: int = 0) -> AbstractContextManager[Any]:
    config = _private.config
    return config.patch(
        allow_rnn=True,
        skip_nnmodule_hook_guards=False,  # else a module's first hook would go unnoticed
        recompile_limit=max(config.recompile_limit, RECOMPILE_LIMIT) + graphs_of_others,
        accumulated_recompile_limit=config.accumulated_recompile_limit + graphs_of_others,
    )


class FrameCompiler(_private.CatchErrorsWrapper):
    def __init__(self, convert: Any, hooks: Any, entry: CodeType, guards: list[Any]) -> None:
        super().__init__(convert, hooks)
        self._entry, self._guards = entry, guards
        self._compiles = 0
        # Counts towards the limit. Threads that raced to compile one frame count once.
        self._distinct: Counter[CodeType] = Counter()

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        code, compiles_before = frame.f_code, self._compiles
        with _private.compile_lock:
            raced = self._compiles != compiles_before
            if raced and code is self._entry:
                raise CompiledMeanwhile
            with tracing_settings(max(_private.graph_count(code) - self._distinct[code], 0)):
                if _is_built_in_layer(frame):
                    result = _private.convert_unfiltered(self, frame, cache_entry, frame_state)
                else:
                    result = super().__call__(frame, cache_entry, frame_state)
            if result.guarded_code is not None:
                self._compiles += 1
                self._distinct[code] += not raced
                self._guards.append(result.guarded_code.guard_manager)
            return result


def _is_built_in_layer(frame: Any) -> bool:
    """Dynamo leaves torch.nn's own layers in eager when a graph break, or a hook, strands them."""
    code = frame.f_code
    if code.co_name != "forward" or not code.co_filename.startswith(_BUILT_IN_LAYERS):
        return False
    layer = frame.f_locals.get("self")
    return (
        isinstance(layer, torch.nn.Module)
        and next(layer.parameters(), None) is not None
        and not (_private.config.disable or _torch.observing_mode_active())
    )
