"""Runs one XLA segment: picks the program for the call's sizes, compiling it if it is due."""

from __future__ import annotations

import logging
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from typing import Any

import torch

from torch2xla import counters
from torch2xla.converters import Target
from torch2xla.errors import FallbackWarning, explain, user_line
from torch2xla.graph.capture import as_module
from torch2xla.graph.ops import outputs, placeholders
from torch2xla.graph.serialize import fingerprint
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of, tensor_specs
from torch2xla.lowering.prepare import prepare
from torch2xla.lowering.repeat import repeated
from torch2xla.lowering.support import Unlowerable
from torch2xla.options import Options
from torch2xla.passes.partition import Segment
from torch2xla.runtime.crossing.remote import RemoteProgram, lay_out
from torch2xla.runtime.devices.discovery import CPU, home_device, target_for
from torch2xla.runtime.devices.placement import Placement
from torch2xla.runtime.executable import Signature, compile_function
from torch2xla.runtime.program import Program
from torch2xla.runtime.sizes.recurrence import Recurrence
from torch2xla.runtime.weights import residence

log = logging.getLogger(__name__)

MAX_PROGRAMS = 64

AnyProgram = Program | RemoteProgram

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}

_runners: weakref.WeakSet[SegmentRunner] = weakref.WeakSet()


def forget_programs() -> None:
    """Dynamo holds its graphs even after a reset, and a process can map only so many programs."""
    for runner in list(_runners):
        with runner._lock:
            runner.programs.clear()


class SegmentRunner:
    def __init__(self, segment: Segment, options: Options, placement: Placement | None) -> None:
        self.__name__ = self.__qualname__ = "xla_segment"
        self.segment, self.options = segment, options
        self.placement = placement
        # The results that may stay on a device that torch cannot see.
        self.kept_results: Container[int] = ()
        self.programs: OrderedDict[Any, AnyProgram | Unlowerable] = OrderedDict()
        self._symbol_count = len(segment.symbols)
        specs = [spec_of(node) for node in placeholders(segment.graph)[self._symbol_count :]]
        self._numbers = [
            (i, _NUMBER_DTYPES[spec.kind])
            for i, spec in enumerate(specs)
            if isinstance(spec, ScalarSpec)
        ]
        self._device = home_device(tensor_specs([spec_of(n) for n in segment.graph.nodes]))
        self._recurrence = Recurrence()
        self._is_random = False
        self._warned = False
        self._lock = threading.RLock()
        _runners.add(self)

    def __call__(self, *args: Any) -> Any:
        key = (args[: self._symbol_count], target_for(self._device, self.placement))
        tensors: Any = args[self._symbol_count :]
        if self._numbers:
            tensors = list(tensors)
            for i, dtype in self._numbers:
                tensors[i] = torch.tensor(tensors[i], dtype=dtype, device=CPU)
        program = self.programs.get(key) or self._new_program(key, tensors)
        if len(self.programs) > 1 or self._warned:
            self._note_use(key)
        if program is None or isinstance(program, Unlowerable):
            return self._run_in_torch(args, program)
        return program(tensors)

    def _note_use(self, key: Any) -> None:
        with self._lock:
            self._recurrence.note(key)
            if key in self.programs:
                self.programs.move_to_end(key)

    def _new_program(
        self, key: Any, tensors: Sequence[torch.Tensor]
    ) -> AnyProgram | Unlowerable | None:
        with self._lock:
            if key not in self.programs:
                if not self._should_compile(key):
                    self._warn_of_new_shape()
                    return None
                self.programs[key] = self._compile(key[0], key[1], tensors)
                if len(self.programs) > MAX_PROGRAMS:
                    evicted, _ = self.programs.popitem(last=False)
                    self._recurrence.forget(evicted)
            return self.programs[key]

    def _should_compile(self, key: Any) -> bool:
        policy = self.options.new_shapes
        # PyTorch would draw other random numbers from the same seed.
        if not self.programs or self.options.strict or policy == "compile" or self._is_random:
            return True
        if self.placement is not None:
            return True  # PyTorch would need every weight back from the device
        if any(sizes == key[0] for sizes, _ in self.programs):
            return True  # only the precision changed
        return policy == "auto" and self._recurrence.is_due(key)

    def _compile(
        self, sizes: tuple[int, ...], target: Target, tensors: Sequence[torch.Tensor]
    ) -> AnyProgram | Unlowerable:
        bindings = dict(zip(self.segment.symbols, sizes, strict=True))
        why = "a new shape" if self.programs else "its first call"
        log.info(
            "Compiling a graph of %d ops for %s %s",
            len(self.segment.graph.nodes),
            why,
            bindings or "",
        )
        try:
            graph = prepare(self.segment.graph, bindings, target)
        except Unlowerable as error:  # a converter that took the first sizes rejects these
            if self.options.strict:
                raise
            warnings.warn(f"{error}\nIts graph runs in PyTorch at these sizes.", FallbackWarning, 2)
            return error.with_traceback(None)
        inputs = [_as_tensor(spec_of(node)) for node in placeholders(graph)[len(sizes) :]]
        results = [spec_of(node) for node in outputs(graph)[self.segment.writes :]]
        signature = Signature(tuple(inputs), tuple(results), self.segment.writes)
        repeats = self.options.repeats and self.segment.is_whole
        layout = lay_out(self.placement, signature, tensors) if self.placement else None
        executable = compile_function(
            repeated(graph, sizes, signature)
            if repeats
            else lambda walker, args: walker.run(graph, [*sizes, *args]),
            signature,
            target,
            self.options,
            identity=self._fingerprint and (self._fingerprint, sizes, repeats),
            layout=layout,
        )
        self._is_random = executable.is_random
        if layout is not None:
            kept = None if self.options.verify else self.kept_results  # it reads all in PyTorch
            return RemoteProgram(executable, signature, layout, kept)
        return Program(executable, signature)

    @cached_property
    def _fingerprint(self) -> str | None:
        return fingerprint(self.segment.graph)

    def _warn_of_new_shape(self) -> None:
        if not self._warned:
            self._warned = True
            cause = "This call has a new shape, and runs in PyTorch: XLA compiles each shape anew."
            remedy = (
                "Pad inputs to a few sizes (a tokenizer's pad_to_multiple_of), "
                'or pass new_shapes="compile".'
            )
            warnings.warn(explain(cause, user_line(), remedy), FallbackWarning, stacklevel=2)

    def _run_in_torch(self, args: tuple[Any, ...], rejection: Unlowerable | None) -> Any:
        counters.count("torch_calls")
        if rejection is not None:
            counters.count_fallbacks([rejection.op])
        residence.fetch(*args)
        values = self._in_torch(*args)
        writes = self.segment.writes
        with torch.no_grad():
            for state, value in zip(args[self._symbol_count :], values[:writes], strict=False):
                state.copy_(value)
        return values[writes:]

    @cached_property
    def _in_torch(self) -> Callable[..., Any]:
        return as_module(self.segment.graph).forward


def _as_tensor(spec: Any) -> TensorSpec:
    is_number = isinstance(spec, ScalarSpec)
    return TensorSpec((), (), _NUMBER_DTYPES[spec.kind], CPU) if is_number else spec
