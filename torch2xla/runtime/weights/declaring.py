"""Finds the weights of a model, a Dynamo graph or a training step, and names them."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from torch2xla._compat import _torch
from torch2xla.compiler.targets.discovery import home_device
from torch2xla.compiler.targets.placement import Placement, placement_for
from torch2xla.graph.capture import dotted_name
from torch2xla.graph.spec import describe
from torch2xla.options import Options
from torch2xla.runtime.weights import hooks, residence

_INTO_MODULE = re.compile(r"\._(modules|parameters|buffers)\[")


def placement_of(values: Iterable[Any], options: Options) -> Placement | None:
    if options.device is None and options.mesh is None:
        return None
    return placement_for(options, home_device(describe(v) for v in values if isinstance(v, Tensor)))


def declare(model: nn.Module, options: Options) -> Placement | None:
    """Names the model's weights, and checks that the options suit them."""
    placement = placement_of(model.parameters(), options)
    if placement is None:
        return None
    names: dict[Tensor, list[str]] = defaultdict(list)
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            names[tensor].append(name.replace("_orig_mod.", ""))
    real = [t for t in names if not (nn.parameter.is_lazy(t) or t.is_meta)]
    if placement.rules is not None:
        placement.rules.check_patterns([name for aliases in names.values() for name in aliases])
        for tensor in real:
            placement.rules.weight(names[tensor], tensor.shape)
    _enrol(real, [names[tensor] for tensor in real])
    return placement


def _enrol(
    weights: Sequence[Tensor], names: Iterable[Sequence[str]] = ()
) -> list[residence.Resident]:
    """Gives a record for each weight. Without names, they keep those that they have."""
    groups = list(map(_parts, weights))
    found = iter(residence.enrol_weights([part for parts in groups for part in parts]))
    firsts = []
    for weight, parts, aliases in zip_longest(weights, groups, names):
        for part in parts:
            resident = next(found)
            if aliases and (part is weight or part.shape == weight.shape):
                resident.names = aliases
            if part is parts[0]:
                firsts.append(resident)
    return firsts


def _parts(weight: Any) -> list[Tensor]:
    """Of a subclass, such as a quantized weight, programs take the tensors inside it."""
    return [attrgetter(path)(weight) for path in _torch.paths_to_parts(weight)] or [weight]


class Trained:
    """Keeps a model's and its optimizer's tensors on the device from step to step."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, options: Options
    ) -> None:
        self._model, self._optimizer, self._options = model, optimizer, options
        self._declare()

    def keep(self, loss_inputs: Sequence[Any], state: Sequence[tuple[Tensor, Tensor]]) -> None:
        """`state` pairs each tensor of the optimizer's with its parameter, to be split like it."""
        weights = (x for x in loss_inputs if id(x) in self._ours or isinstance(x, nn.Parameter))
        if new := [weight for weight in weights if not residence.residents(weight)]:
            self._declare()  # their memory, or the model, has been replaced
            residence.enrol_weights(new)
        owners = residence.enrol_weights([param for _, param in state])
        kept = residence.enrol_weights([tensor for tensor, _ in state])
        for (tensor, param), resident, owner in zip(state, kept, owners, strict=True):
            resident.names = owner.names if tensor.shape == param.shape else ()
            resident.may_run_ahead = owner.may_run_ahead = True

    def _declare(self) -> None:
        declare(self._model, self._options)
        hooks.fetch_before_use(self._model, self._optimizer)
        tensors = [*self._model.parameters(), *self._model.buffers()]
        self._ours = set(map(id, tensors))
        for resident in _enrol([t for t in tensors if not nn.parameter.is_lazy(t)]):
            resident.may_run_ahead = True


class Inputs(NamedTuple):
    """What a Dynamo graph is first called with."""

    values: Sequence[Any]
    # The expressions by which Dynamo reaches them, and the namespace of those.
    sources: Sequence[str]
    scope: dict[str, Any]

    @classmethod
    def of(cls, module: fx.GraphModule, examples: Sequence[Any]) -> Inputs:
        """Inside a Dynamo backend."""
        sources = list(map(_torch.source_name, module.graph.find_nodes(op="placeholder")))
        return cls(examples, sources, _torch.traced_scope())

    def weights(self) -> list[int]:
        """The positions of the parameters and buffers."""
        return [
            i
            for i, (value, source) in enumerate(zip(self.values, self.sources, strict=True))
            if isinstance(value, nn.Parameter)
            or (isinstance(value, Tensor) and "._buffers[" in source)
        ]

    def models(self) -> Iterator[nn.Module]:
        """The outermost modules through which the weights are reached."""
        for root in {_INTO_MODULE.split(self.sources[i])[0] for i in self.weights()}:
            with suppress(NameError, KeyError):  # a source that goes through Dynamo's own helpers
                if isinstance(value := eval(root, dict(self.scope)), nn.Module):
                    yield value


def weight_names(
    inputs: Inputs, options: Options, placement: Placement
) -> dict[int, Sequence[str]]:
    """The names of each input that is a parameter or a buffer."""
    sources, weights = inputs.sources, {i: inputs.values[i] for i in inputs.weights()}
    residents = dict(zip(weights, _enrol(list(weights.values())), strict=True))
    if placement.rules is not None and placement.rules.patterns:
        ids = set(map(id, weights.values()))
        models = [*inputs.models(), *_modules_being_called()]
        owners = [m for m in models if not ids.isdisjoint(map(id, m.parameters()))]
        is_declared = any(resident.names for resident in residents.values())
        # A module that was declared may well be larger than any that can be found from here.
        found = max(owners, key=lambda m: sum(1 for _ in m.modules()), default=None)
        if found is None and not is_declared and weights:
            placement.rules.check_patterns([dotted_name(sources[i]) for i in weights])
        elif found is not None and not (is_declared and _is_part_of_more(found)):
            declare(found, options)
    return {i: resident.names or [dotted_name(sources[i])] for i, resident in residents.items()}


def _is_part_of_more(model: nn.Module) -> bool:
    name, param = next(model.named_parameters())
    known = _enrol([param])[0].names
    return bool(known) and name.replace("_orig_mod.", "") not in known


def _modules_being_called() -> Iterator[nn.Module]:
    """After a graph break, the frame being compiled may be that of one layer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "self" in frame.f_code.co_varnames[:1]:
            caller = frame.f_locals.get("self")
            if isinstance(caller, nn.Module):
                yield caller


def on_device(
    run: Callable[..., Any],
    names: dict[int, Sequence[str]],
    placement: Placement,
    checks_batch: bool,
) -> Callable[..., Any]:
    """Dynamo gives one graph to all models of a class, so each call's weights are enrolled."""

    def call(*inputs: Any) -> Any:
        with _torch.no_torch_function():
            weights = [inputs[i] for i in names]
            for weight, resident in zip(weights, _enrol(weights, names.values()), strict=True):
                # An optimizer will read what gets a gradient, and AOTAutograd may write a buffer.
                is_trained = weight.requires_grad and torch.is_grad_enabled()
                if resident.is_ahead and (is_trained or not isinstance(weight, nn.Parameter)):
                    residence.fetch(weight)
            if checks_batch and placement.rules is not None:
                others = (value for i, value in enumerate(inputs) if i not in names)
                placement.rules.check_batch(v.shape for v in others if isinstance(v, Tensor))
        return run(*inputs)

    return call


def fetching(
    run: Callable[..., Any], is_placed: bool, is_verified: bool, goes_on_in_torch: bool
) -> Callable[..., Any]:
    """Fetches for the code in and after a Dynamo graph that reads the tensors' own memory."""

    def call(*inputs: Any) -> Any:
        if residence.ahead and not is_placed:
            residence.fetch(*inputs)
        elif is_placed and is_verified:
            residence.fetch_all()
        results = run(*inputs)
        if is_placed and goes_on_in_torch:
            residence.fetch_all()
        return results

    return call
