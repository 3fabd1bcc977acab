"""freeze=True: computes what depends on the weights alone once, from a snapshot of them."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, fx, nn

from torch2xla._compat import _torch
from torch2xla.compiler.cache.outlines import Outline
from torch2xla.compiler.passes.folding import Folded, fold
from torch2xla.errors import OptionError, explain, user_line
from torch2xla.graph.capture import as_module
from torch2xla.graph.facts import Role
from torch2xla.graph.ops import inputs_with
from torch2xla.options import Options
from torch2xla.runtime.weights import changes, declaring, residence

_TAG = "_torch2xla_tag"
_lock = threading.RLock()


def refuse_gradients(module: fx.GraphModule) -> None:
    results = (
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    )
    if any(getattr(result, "grad_fn", None) is not None for result in results):
        cause = "freeze=True is for inference, and this call needs gradients."
        remedy = "Call the model under torch.no_grad(), or remove freeze=True."
        raise OptionError(explain(cause, user_line(), remedy))


class _Tag:
    """Lives as long as one parameter. A weak reference to that would make `swap_tensors` raise."""

    def __init__(self, owner: int) -> None:
        self.owner = owner

    def __reduce__(self) -> Any:
        return OrderedDict, ()  # which loads without torch2xla, and under weights_only

    @classmethod
    def of(cls, parameter: Tensor) -> _Tag:
        tag = vars(parameter).get(_TAG)
        if not isinstance(tag, cls) or tag.owner != id(parameter):
            tag = vars(parameter)[_TAG] = cls(id(parameter))
        return tag


class Snapshot:
    """Parameters as they were when first seen. All the graphs of one frozen model share it."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[_Tag, dict[Any, Tensor]]
        self._copies = weakref.WeakKeyDictionary()

    def of(self, parameter: Tensor) -> Tensor:
        with _lock, _torch.neutral_dispatch():
            copies = self._copies.setdefault(_Tag.of(parameter), {})
            form = parameter.shape, parameter.stride(), parameter.dtype, parameter.device
            if form not in copies:
                residence.fetch(parameter)
                copies[form] = parameter.detach().clone()
            return copies[form]


class _Shared:
    """Dynamo gives all calls of torch.compile the graphs of the first, so they share a snapshot.

    Each call that freezes renews it.
    """

    _compiled = _count = 0
    _snapshot = Snapshot()

    @classmethod
    def snapshot(cls) -> Snapshot:
        if cls._compiled != (compiled := _torch.compiled_count()):
            count = _torch.times_compiled(lambda options: options.get("freeze") is True)
            if count != cls._count:
                cls._snapshot = Snapshot()
            cls._compiled, cls._count = compiled, count
        return cls._snapshot


def forget_snapshot() -> None:
    """After a reset, Dynamo counts the calls of torch.compile from zero again."""
    _Shared._compiled = _Shared._count = -1


def snapshot_models(inputs: declaring.Inputs, options: Options) -> None:
    """Takes in the parameters that only a later graph will read, as on another branch."""
    snapshot = options.snapshot or _Shared.snapshot()
    for model in inputs.models():
        for parameter in model.parameters():
            if type(parameter) is nn.Parameter:
                snapshot.of(parameter)


class FrozenGraph:
    """Runs a graph on a snapshot of its weights. A buffer that is seen to change is left live."""

    def __init__(self, outline: Outline, build: Callable[..., Any], options: Options) -> None:
        self.graph, self._build, self._options = outline.graph, build, options
        self._frozen: _Frozen | None = None
        self._lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Any:
        snapshot = self._options.snapshot or _Shared.snapshot()
        if _torch.observing_mode_active():
            for i in inputs_with(self.graph, Role.WEIGHT):
                if isinstance(inputs[i], nn.Parameter):
                    inputs[i] = snapshot.of(inputs[i])
            return self._as_traced(inputs)
        frozen = self._frozen or self._refold(inputs)
        constants = frozen.constants(inputs, snapshot)
        while changed := constants.changed_buffers(inputs):
            # The model may write it beyond a graph break, so it is state and not a weight.
            frozen = self._refold(inputs, changed)
            constants = frozen.constants(inputs, snapshot)
        return frozen.run([*(inputs[i] for i in frozen.folded.others), *constants.constants])

    @cached_property
    def _as_traced(self) -> Callable[[list[Any]], Any]:
        """For a dispatch mode, which must see eager's ops."""
        return self._build(Outline(self.graph))

    def _refold(self, inputs: list[Any], live: Sequence[int] = ()) -> _Frozen:
        with self._lock, _torch.neutral_dispatch():
            if self._frozen is None:
                positions = set(inputs_with(self.graph, Role.WEIGHT))
            elif set(live).isdisjoint(self._frozen.folded.weights):
                return self._frozen  # another thread got here first
            else:
                positions = set(self._frozen.folded.weights).difference(live)
            folded = fold(self.graph, positions, self._options.kernels)
            self._frozen = _Frozen(folded, self._build(Outline(folded.main)), inputs)
            return self._frozen


class _Frozen:
    """Dynamo gives one graph to all models of a class, so each has its own constants."""

    def __init__(self, folded: Folded, run: Callable[..., Any], inputs: list[Any]) -> None:
        self.folded, self.run = folded, run
        self._parameters = [i for i in folded.weights if isinstance(inputs[i], nn.Parameter)]
        self._snapshot: Snapshot | None = None
        self._constants: dict[tuple[int, ...], _Constants] = {}

    def constants(self, inputs: list[Any], snapshot: Snapshot) -> _Constants:
        if snapshot is not self._snapshot:
            self._snapshot, self._constants = snapshot, {}
        key = tuple(id(inputs[i]) for i in self._parameters)
        return self._constants.get(key) or self._take(key, inputs, snapshot)

    def _take(self, key: tuple[int, ...], inputs: list[Any], snapshot: Snapshot) -> _Constants:
        with _lock, _torch.neutral_dispatch():
            if key not in self._constants:
                copies = {i: snapshot.of(inputs[i]) for i in self._parameters}
                buffers = [i for i in self.folded.weights if i not in copies]
                weights = (
                    copies[i] if i in copies else inputs[i].clone() for i in self.folded.weights
                )
                constants = as_module(self.folded.constants).forward(*weights)
                marks = [(i, inputs[i], _mark(inputs[i])) for i in buffers]
                self._constants[key] = _Constants(constants, marks)
                for i in self._parameters:
                    weakref.finalize(_Tag.of(inputs[i]), _drop, weakref.ref(self), key)
            return self._constants[key]


@dataclass(frozen=True)
class _Constants:
    constants: Sequence[Tensor]
    buffers: list[tuple[int, Tensor, int]]

    def changed_buffers(self, inputs: list[Any]) -> list[int]:
        return [i for i, t, mark in self.buffers if inputs[i] is not t or _mark(t) != mark]


def _mark(buffer: Tensor) -> int:
    return changes.stamp(buffer.untyped_storage(), buffer)


def _drop(owner: weakref.ref[_Frozen], key: tuple[int, ...]) -> None:
    if (frozen := owner()) is not None:
        frozen._constants.pop(key, None)
