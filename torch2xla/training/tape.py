"""Records what code does to stand-in tensors, which have a shape and a dtype but no values.

Each float in the recorded calls becomes a numbered slot. So two runs that differ only in their
numbers, such as a learning rate or a bias correction, give equal tapes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch2xla._compat._torch import TorchDispatchMode, pytree, storage_id, training

aten = torch.ops.aten

_FILLS = {aten.zeros_like.default: 0, aten.ones_like.default: 1, aten.full_like.default: None}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CannotRecord(Exception):
    pass


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


class Source(NamedTuple):
    """Where an input of a tape comes from."""

    # "param", "grad" or "state" of the parameter at `position`; a "fill" like it; or a "tensor".
    kind: str
    position: int = 0
    # The state's key, the fill's value and dtype, or the tensor.
    detail: Any = None


class Ref(NamedTuple):
    # "input", "result" or "number". Each is counted from zero.
    kind: str
    position: int


class Tape(NamedTuple):
    # Each is an op, its arguments, and its keyword arguments as pairs.
    calls: tuple[tuple[Any, tuple[Any, ...], tuple[Any, ...]], ...]
    outputs: tuple[Ref, ...]

    def replay(self, inputs: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        results: list[Tensor] = []
        values: dict[str, Sequence[Any]] = {"input": inputs, "result": results, "number": numbers}

        def resolve(argument: Any) -> Any:
            if isinstance(argument, Ref):
                return values[argument.kind][argument.position]
            return list(map(resolve, argument)) if isinstance(argument, tuple) else argument

        for op, args, kwargs in self.calls:
            result = op(*map(resolve, args), **{name: resolve(value) for name, value in kwargs})
            if not _written_arguments(op):
                results += result if isinstance(result, (tuple, list)) else [result]
        return [resolve(output).clone() for output in self.outputs]


class Standin(Tensor):
    layout_: Geometry
    source: Source | None
    # Inputs are numbered as they are first used.
    ref: Ref | None

    __torch_function__ = training.no_torch_function_override  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, layout: Geometry, source: Source | None = None) -> Any:
        self = training.make_wrapper_subclass(
            cls, layout.shape, layout.stride, dtype=layout.dtype, device=layout.device
        )
        self.layout_, self.source, self.ref = layout, source, None
        return self

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise CannotRecord("it keeps a tensor outside its per-parameter state")

    def __setitem__(self, index: Any, value: Any) -> None:
        # torch would read a 0-d mask's value, and one tape serves parameters of every rank.
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
        if is_mask and index.shape == self.shape and getattr(value, "ndim", 0) == 0:
            self.masked_fill_(index, value)
        else:
            super().__setitem__(index, value)

    # Assigning to .data reaches no op, so it would go unrecorded.
    data = property(Tensor.detach, lambda self, value: self.detach().copy_(value))  # type: ignore[assignment]


class Recorder(TorchDispatchMode):
    """Ops on stand-ins are recorded. Ops on real tensors alone, such as a step count, just run."""

    def __init__(self, merge_numbers: bool) -> None:
        super().__init__()
        self.sources: list[Source] = []
        self.numbers: list[float] = []
        # Real tensors whose values the step changes, by their storage. Stand-ins are made at need.
        self._taken_over: dict[int, list[Any]] = {}
        self.made: list[weakref.ref[Standin]] = []
        self._calls: list[Any] = []
        self._results = 0
        self._slots: dict[Any, int] | None = {} if merge_numbers else None

    def tape(self, outputs: Sequence[Standin]) -> Tape:
        return Tape(tuple(self._calls), tuple(map(self.ref, outputs)))

    def take_over(self, tensor: Tensor, standin: Standin | None = None) -> None:
        """Ops on its memory are recorded from now on."""
        self._taken_over.setdefault(storage_id(tensor), [tensor, standin])

    def ref(self, standin: Standin) -> Ref:
        if standin.ref is None:
            assert standin.source is not None
            standin.ref = Ref("input", len(self.sources))
            self.sources.append(standin.source)
        return standin.ref

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not types and not (self._taken_over and self._reads_taken_over(args, kwargs)):
            return op(*args, **kwargs)
        if op in _FILLS and (fill := self._fill(op, args, kwargs)) is not None:
            return fill
        targets = [args[i] if i < len(args) else kwargs[name] for i, name in _written_arguments(op)]
        for target in targets:
            for tensor in target if isinstance(target, list) else [target]:
                if not isinstance(tensor, Standin):
                    self.take_over(tensor)
        self._calls.append((op, *_map_call(lambda value: self._record(op, value), args, kwargs)))
        if targets:
            return (*targets, None)[0 if training.result_count(op) else -1]
        return self._standins(_result_layouts(op, *_map_call(_described, args, kwargs)))

    def _fill(self, op: Any, args: Any, kwargs: Any) -> Standin | None:
        """Makes new state an input, so that the first step's tape equals the second's."""
        like = getattr(args[0], "source", None)
        if like is None or like.kind not in ("param", "grad"):
            return None
        if kwargs.get("device") not in (None, args[0].device):
            return None
        layout = args[0].layout_._replace(dtype=kwargs.get("dtype") or args[0].dtype)
        value = args[1] if _FILLS[op] is None else _FILLS[op]
        standin = Standin(layout, Source("fill", like.position, (value, layout.dtype)))
        self.made.append(weakref.ref(standin))
        return standin

    def _record(self, op: Any, value: Any) -> Any:
        if isinstance(value, Standin):
            return self.ref(value)
        if isinstance(value, Tensor):
            if (found := self._taken_over.get(storage_id(value))) is None:
                return self.ref(Standin(Geometry.of(value), Source("tensor", detail=value.clone())))
            layout, whole = Geometry.of(value), found[0]
            if (layout, value.storage_offset()) != (Geometry.of(whole), whole.storage_offset()):
                raise CannotRecord("it uses a view of a tensor that the step changes")
            if found[1] is None:
                found[1] = Standin(layout, Source("tensor", detail=whole))
            return self.ref(found[1])
        if not isinstance(value, float):
            return value
        slot = len(self.numbers)
        if self._slots is not None:
            slot = self._slots.setdefault((op, value), slot)
        if slot == len(self.numbers):
            self.numbers.append(value)
        return Ref("number", slot)

    def _reads_taken_over(self, args: Any, kwargs: Any) -> bool:
        tensors = (v for v in pytree.tree_leaves((args, kwargs)) if isinstance(v, Tensor))
        return any(storage_id(tensor) in self._taken_over for tensor in tensors)

    def _standins(self, layouts: Any) -> Any:
        if not isinstance(layouts, Geometry):
            return type(layouts)(map(self._standins, layouts))
        standin = Standin(layouts)
        standin.ref = Ref("result", self._results)
        self._results += 1
        self.made.append(weakref.ref(standin))
        return standin


def _map_call(fn: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    def convert(value: Any) -> Any:
        return tuple(map(fn, value)) if isinstance(value, (list, tuple)) else fn(value)

    return tuple(map(convert, args)), tuple((k, convert(v)) for k, v in kwargs.items())


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.layout_ if isinstance(value, Standin) else Geometry.of(value)
    # Not a whole number, which the cache would take for an int.
    return 0.5 if isinstance(value, float) else value


@cache
def _written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    if not _NEEDS_VALUES.isdisjoint(op.tags):
        raise CannotRecord(f"its Python code needs the values in a tensor ({op})")
    written = training.written_arguments(op)
    if torch.Tag.inplace_view in op.tags or len(written) > 1:
        raise CannotRecord(f"it calls {op}, whose in-place effects cannot be recorded")
    return written


@lru_cache(maxsize=4096)
def _result_layouts(op: Any, args: Any, kwargs: Any) -> Any:
    options = dict(kwargs)
    devices = [options["device"]] if options.get("device") else []

    def on_meta(value: Any) -> Any:
        if isinstance(value, Geometry):
            if not options.get("device"):
                devices.append(value.device)
            return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")
        if isinstance(value, torch.device):
            return "meta"
        return list(map(on_meta, value)) if isinstance(value, tuple) else value

    result = op(*map(on_meta, args), **{name: on_meta(value) for name, value in kwargs})
    device = max(devices, key=lambda device: device.type != "cpu")
    if not all(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result)):
        raise CannotRecord(f"it calls {op}, which does not give tensors")
    return pytree.tree_map_only(Tensor, lambda t: Geometry.of(t)._replace(device=device), result)
