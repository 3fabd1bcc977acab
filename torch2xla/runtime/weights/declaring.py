"""Finds the weights among a Dynamo graph's inputs, and names them as their model does."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch2xla._compat import _torch
from torch2xla.graph.capture import dotted_name
from torch2xla.graph.spec import describe
from torch2xla.options import Options
from torch2xla.runtime.devices.discovery import home_device
from torch2xla.runtime.devices.placement import Placement, placement_for
from torch2xla.runtime.weights import residence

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
    if placement.rules is not None:
        placement.rules.check_patterns([name for aliases in names.values() for name in aliases])
    for tensor, aliases in names.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            continue
        if placement.rules is not None:
            placement.rules.weight(aliases, tensor.shape)
        _enrol(tensor, aliases)
    return placement


def _enrol(weight: Any, names: Sequence[str] | None = None) -> residence.Resident:
    """Of a subclass, such as a quantized weight, programs take the tensors inside it."""
    if type(weight) not in (Tensor, nn.Parameter) and hasattr(weight, "__tensor_flatten__"):
        parts = [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
        named = [_enrol(part, names if part.shape == weight.shape else None) for part in parts]
        return named[0]
    resident = residence.enrol(weight, "weight")
    if names is not None:
        resident.names = names
    return resident


def weight_positions(module: fx.GraphModule, examples: Sequence[Any]) -> list[int]:
    """Which of a Dynamo graph's inputs are parameters or buffers."""
    inputs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
    return [
        i
        for i, (node, value) in enumerate(inputs)
        if isinstance(value, nn.Parameter)
        or (isinstance(value, Tensor) and "._buffers[" in _torch.source_name(node))
    ]


def weight_names(
    module: fx.GraphModule, examples: Sequence[Any], options: Options, placement: Placement
) -> dict[int, Sequence[str]]:
    """Inside a Dynamo backend: the names of each input that is a parameter or a buffer."""
    sources = [_torch.source_name(node) for node in module.graph.find_nodes(op="placeholder")]
    weights = {i: examples[i] for i in weight_positions(module, examples)}
    residents = {i: _enrol(value) for i, value in weights.items()}
    if placement.rules is not None and placement.rules.patterns:
        ids = set(map(id, weights.values()))
        models = [*_modules_in(sources[i] for i in weights), *_modules_being_called()]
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
    known = _enrol(param).names
    return bool(known) and name.replace("_orig_mod.", "") not in known


def _modules_in(sources: Iterable[str]) -> Iterator[nn.Module]:
    for root in {_INTO_MODULE.split(source)[0] for source in sources}:
        with suppress(NameError, KeyError):  # a source that goes through Dynamo's own helpers
            if isinstance(value := _torch.evaluate_source(root), nn.Module):
                yield value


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
            for i, aliases in names.items():
                resident = _enrol(inputs[i], aliases)
                # An optimizer will read what gets a gradient. AOTAutograd counts a write to a
                # buffer before it happens, which would look like an edit.
                is_trained = inputs[i].requires_grad and torch.is_grad_enabled()
                if resident.is_ahead and (is_trained or not isinstance(inputs[i], nn.Parameter)):
                    residence.fetch(inputs[i])
            if checks_batch and placement.rules is not None:
                others = (value for i, value in enumerate(inputs) if i not in names)
                placement.rules.check_batch(v.shape for v in others if isinstance(v, Tensor))
        return run(*inputs)

    return call
