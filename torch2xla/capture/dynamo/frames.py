"""What happens when a Python frame under a wrapper misses Dynamo's cache.

Dynamo's settings are changed here, where it compiles, so a call that hits the cache pays nothing.
On torch 2.11 all threads share them, and calls that overlapped would leave them changed.
"""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx

import torch2xla
from torch2xla._compat import _torch
from torch2xla._compat._torch import dynamo, frames
from torch2xla._compat._torch.training import one_time_logging_skipped
from torch2xla._support import counters
from torch2xla._support.waiting import waiting
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.capture.linking import Linked
from torch2xla.capture.records.recorder import Recorder
from torch2xla.compiler.lowering.support import remedy_for
from torch2xla.options import Options
from torch2xla.runtime import fallback, weights
from torch2xla.runtime.sizes import seen

log = logging.getLogger(__name__)

# Graphs that one wrapper may keep for one function. Dynamo's default is eight for all users of it.
RECOMPILE_LIMIT = 64

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH2XLA = os.path.dirname(torch2xla.__file__) + os.sep
_BUILT_IN_LAYERS = os.path.join(_TORCH, "nn", "modules", "")
_QUANTIZED_LAYERS = tuple(
    os.path.join(_TORCH, "ao", "nn", *folder, "quantized", "") for folder in ((), ("intrinsic",))
)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class CompiledMeanwhile(BaseException):
    """Another thread compiled this entry point while we waited, so the call should start over."""


class Backend(NamedTuple):
    """What an entry point does with its frames and their graphs."""

    compile: Callable[[fx.GraphModule, Sequence[Any], Options], Linked]
    # Its repr tells this backend's records from those of any that would compile otherwise.
    purpose: Callable[[], Any]
    while_tracing: Callable[[], AbstractContextManager[Any]] = one_time_logging_skipped
    # If given, frames are traced and no record is stored. It hears how each would have started.
    audit: Callable[[str, str], None] | None = None


def compile_dynamo_graph(*args: Any, **keywords: Any) -> Linked:
    from torch2xla.capture import dynamo_graphs  # which a start from records never needs

    return dynamo_graphs.compile_dynamo_graph(*args, **keywords)


DEFAULT_BACKEND = Backend(compile_dynamo_graph, lambda: "wrap")

_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def compile_graph(
    backend: Backend, module: fx.GraphModule, examples: Sequence[Any], options: Options
) -> Callable[..., Any]:
    sizes = seen.input_sizes(module)
    seen.note(options, dynamo.traced_code()[0], sizes)
    linked = backend.compile(module, examples, options)
    if recorder := _recorder.get():
        recorder.note_graph(module, sizes, linked)
    return linked.run


def tracing_settings(
    dynamic: bool | None, graphs_of_others: int = 0
) -> AbstractContextManager[Any]:
    config = dynamo.config
    return config.patch(
        **dynamo.SHAPE_SETTINGS[dynamic],
        allow_rnn=True,
        skip_nnmodule_hook_guards=False,  # else a module's first hook would go unnoticed
        recompile_limit=max(config.recompile_limit, RECOMPILE_LIMIT) + graphs_of_others,
        accumulated_recompile_limit=config.accumulated_recompile_limit + graphs_of_others,
    )


class FrameCompiler(dynamo.CatchErrorsWrapper):
    def __init__(
        self,
        convert: Any,
        hooks: Any,
        entry: CodeType,
        compiled: list[Any],
        settings: Settings,
        backend: Backend,
    ) -> None:
        super().__init__(convert, hooks)
        self._entry, self._compiled = entry, compiled
        self._settings, self._backend = settings, backend
        self._compiles = 0
        # Counts towards the limit. Threads that raced to compile one frame count once.
        self._distinct: Counter[CodeType] = Counter()
        self._reported: set[CodeType] = set()

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        code, compiles_before = frame.f_code, self._compiles
        if _is_quantized_layer(code):
            return self._count_quantized_layer(frame)
        if reason := fallback.for_new_frame():
            if code is self._entry or self._entry not in self._reported:
                self._reported.add(self._entry)
                fallback.leave_to_python(reason)
            return dynamo.ConvertFrameReturn(apply_to_code=False)
        with waiting(f"tracing {_subject(frame)}"), dynamo.compile_lock:
            raced = self._compiles != compiles_before
            if raced and code is self._entry:
                raise CompiledMeanwhile
            # Dynamo reads the value of a 0-d tensor, such as a batch norm's count.
            weights.fetch_all(only_scalars=True)
            others = max(dynamo.graph_count(code) - self._distinct[code], 0)
            with (
                tracing_settings(self._settings.dynamic, others),
                self._backend.while_tracing(),
                dynamo.distribution_checks_off(),
            ):
                result = self._from_record_or_trace(frame, cache_entry, frame_state)
            if result.guarded_code is not None:
                self._compiles += 1
                self._distinct[code] += not raced
                self._compiled.append(result.guarded_code)
            elif kind := _kind_that_dynamo_skips(frame):
                self._report_skip(kind)
            return result

    def _from_record_or_trace(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        settings, backend, options = self._settings, self._backend, self._settings.options
        is_forced, purpose = _is_built_in_layer(frame), (backend.purpose(), settings.fullgraph)
        recorder = Recorder(frame, options, purpose, is_forced)
        is_trusted = recorder.look() and not (options.verify or backend.audit)
        if is_trusted and (result := recorder.install(frame_state)):
            return result
        traces: list[frames.Trace] = []
        before, token = frames.times_traced(frame_state), _recorder.set(recorder)
        self.hooks.traces = traces if recorder.is_on else None  # type: ignore[attr-defined]
        try:
            if is_forced:
                result = dynamo.convert_unfiltered(self, frame, cache_entry, frame_state)
            else:
                result = super().__call__(frame, cache_entry, frame_state)
        finally:
            _recorder.reset(token)
            self.hooks.traces = None  # type: ignore[attr-defined]
            if was_traced := frames.times_traced(frame_state) != before:
                counters.count("traces")
        if was_traced:
            outcome = recorder.finish(next(iter(traces), None), result, not backend.audit)
            log.info("Dynamo traced %s. %s", _subject(frame), outcome)
            if backend.audit:
                backend.audit(_subject(frame), outcome)
        return result

    def _count_quantized_layer(self, frame: Any) -> Any:
        """Dynamo would skip its code for good, and no later call could be counted."""
        if frame.f_code not in self._reported:
            self._report_skip("quantized")
            self._reported.add(frame.f_code)
        layer = type(frame.f_locals.get("self"))
        counters.count_fallbacks([f"{layer.__module__.partition('.modules')[0]}.{layer.__name__}"])
        return dynamo.ConvertFrameReturn(apply_to_code=False)

    def _report_skip(self, kind: str) -> None:
        reason = fallback.Reason(
            f"A {kind} tensor keeps this code in PyTorch.", remedy_for(kind), ""
        )
        fallback.announce(reason, self._settings.options.strict)


def _subject(frame: Any) -> str:
    """The class of the module that the frame is given, or else the name of its function."""
    given = dict(frame.f_locals)
    modules = (type(v).__name__ for v in given.values() if issubclass(type(v), torch.nn.Module))
    return next(modules, None) or getattr(given.get("callee"), "__name__", frame.f_code.co_name)


def _kind_that_dynamo_skips(frame: Any) -> str | None:
    """Dynamo silently leaves a frame in eager for one of these, and calls no backend."""
    code, arguments = frame.f_code, dict(frame.f_locals)
    if code.co_filename.startswith((_TORCH, _TORCH2XLA)):
        return None
    for value in arguments.values():
        items = (
            value.values() if type(value) is dict else value if type(value) is tuple else [value]
        )
        for item in items:
            if isinstance(item, torch.Tensor) and (item.is_quantized or item.layout in _SPARSE):
                return "quantized" if item.is_quantized else "sparse"
    return None


def _is_quantized_layer(code: CodeType) -> bool:
    return code.co_name == "forward" and code.co_filename.startswith(_QUANTIZED_LAYERS)


def _is_built_in_layer(frame: Any) -> bool:
    """Dynamo leaves torch.nn's own layers in eager when a graph break, or a hook, strands them."""
    code = frame.f_code
    if code.co_name != "forward" or not code.co_filename.startswith(_BUILT_IN_LAYERS):
        return False
    layer = frame.f_locals.get("self")
    return (
        isinstance(layer, torch.nn.Module)
        and next(layer.parameters(), None) is not None
        and not (dynamo.config.disable or _torch.observing_mode_active())
    )
