"""The compiled entry points of one wrapper and of the children reached through it."""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

from torch import fx

from torch2xla._compat._torch import dynamo
from torch2xla._compat._torch.dynamo import GLOBAL_HOOKS
from torch2xla.capture import linking
from torch2xla.capture.dynamo.frames import (
    DEFAULT_BACKEND,
    Backend,
    CompiledMeanwhile,
    FrameCompiler,
    compile_graph,
    tracing_settings,
)
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.compiler.cache import library
from torch2xla.runtime import fallback

_serial_numbers = itertools.count()


class Compiler:
    """Holds no module, so its graphs go when the last wrapper that uses it does."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Child wrappers by their module's id, so that one that is still held is handed out again.
        self.wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # What `warm_up` has to call. Each is given a function that wraps a model for this compiler.
        self.rehearsals: list[Callable[[Callable[[Any], Any]], None]] = []
        self._kept: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def entry(self, template: Callable[..., Any], key: Any) -> Entry:
        return self.kept((template, key), lambda: Entry(template, self.settings))

    def kept(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            with self._lock:
                if key not in self._kept:
                    self._kept[key] = make()
        return self._kept[key]


class Entry:
    """A function compiled by Dynamo, with graphs and a recompile limit of its own."""

    def __init__(
        self,
        template: Callable[..., Any],
        settings: Settings,
        backend: Backend = DEFAULT_BACKEND,
    ) -> None:
        self._function = _with_own_code(template)
        self._settings, self._backend = settings, backend
        # After a graph break, graphs hang on the model's own code, which outlives this entry.
        self._compiled: list[Any] = []
        weakref.finalize(self, _discard_graphs, self._compiled).atexit = False
        library.start_if_likely(settings.options)
        self._plain = self._compile()
        self._hooked: tuple[Any, Callable[..., Any]] = (None, self._plain)

    def __call__(self, *args: Any) -> Any:
        if reason := fallback.for_python(args):
            fallback.leave_to_python(reason, self._settings.options.strict)
            return self._function(*args)
        run = self._for_global_hooks() if any(GLOBAL_HOOKS) else self._plain
        while True:
            try:
                if dynamo.stance().endswith("then_compile"):
                    # These stances bring a callback of their own.
                    with tracing_settings(self._settings.dynamic), self._backend.while_tracing():
                        return run(*args)
                return run(*args)
            except CompiledMeanwhile:
                pass
            except RuntimeError as error:
                if not dynamo.is_another_threads_trace(error):
                    raise
            # Dynamo caches the other thread's graph only once that thread's callback has returned.
            time.sleep(0.05)

    def _for_global_hooks(self) -> Callable[..., Any]:
        """Dynamo has no guard on the global hooks, so each set of them gets graphs of its own."""
        hooks = [tuple(table.values()) for table in GLOBAL_HOOKS]
        if self._hooked[0] != hooks:
            self._hooked = (hooks, self._compile())
        return self._hooked[1]

    def _compile(self) -> Callable[..., Any]:
        settings, backend = self._settings, self._backend

        # Dynamo tells graphs apart by their backend's identity.
        def xla_jax(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            return compile_graph(backend, module, example_inputs, settings.options)

        xla_jax.reset = linking.reset  # type: ignore[attr-defined]
        callback = partial(
            FrameCompiler,
            entry=self._function.__code__,
            compiled=self._compiled,
            settings=settings,
            backend=backend,
        )
        decorate = dynamo.dynamo_decorator(xla_jax, settings.fullgraph, callback)
        return decorate(self._function)


def _with_own_code(template: Any) -> FunctionType:
    """Dynamo keeps graphs by code object, and what it has learnt of shapes by file and line."""
    code = template.__code__.replace(co_filename=f"<torch2xla.wrap {next(_serial_numbers)}>")
    return FunctionType(code, template.__globals__, template.__name__)


def _discard_graphs(compiled: list[Any]) -> None:
    while compiled:
        dynamo.discard_graph(compiled.pop())


def call(callee: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return callee(*args, **kwargs)


def call_method(
    method: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return method(module, *args, **kwargs)
