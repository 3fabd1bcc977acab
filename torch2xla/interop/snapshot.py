"""A model as it was when it was converted, so that later traces agree with the first."""

from __future__ import annotations

import copy
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torch2xla._compat._torch import exporting
from torch2xla.compiler.targets.discovery import start_beside_torch
from torch2xla.errors import Error, explain, user_line
from torch2xla.graph.spec import TensorSpec, describe
from torch2xla.interop.composites import model_state, parts
from torch2xla.module import unwrap
from torch2xla.runtime.weights import fetch_all

_CONTAINERS = (dict, OrderedDict, list, set)
_installing = threading.RLock()

# Each module's `training` flag, in the order of `Snapshot.modules`.
Modes = tuple[bool, ...]


class Snapshot:
    """Holds every module's attributes, and copies no tensor.

    Traces run on the model itself, since a copy's hooks and closures would reach the original.
    """

    def __init__(self, model: nn.Module) -> None:
        model = unwrap(model)
        if not isinstance(model, nn.Module):
            cause = f"The model must be a torch.nn.Module, and is a {type(model).__name__}."
            raise Error(explain(cause, user_line(), "Put the code in a module's forward."))
        fetch_all()
        start_beside_torch()
        self.model = model
        self.modules = dict(model.named_modules())
        self.parameters, self.buffers, self.composites = model_state(model)
        # The buffers that are parts of a composite.
        self.parts = {part for item in self.composites.items() for part in parts(*item)}
        self.modes: Modes = tuple(module.training for module in self.modules.values())
        self._attributes = [_copied(vars(module)) for module in self.modules.values()]
        state = {**self.parameters, **self.buffers}
        for name, tensor in state.items():
            if nn.parameter.is_lazy(tensor):
                cause = f"{name} is not initialised yet."
                raise Error(explain(cause, user_line(), "Run the model once first."))
        self.specs: dict[str, TensorSpec] = {name: describe(t) for name, t in state.items()}
        self.device = next((t.device for t in state.values() if t.is_cuda), torch.device("cpu"))

    @contextmanager
    def installed(self, modes: Modes) -> Iterator[None]:
        """Puts the recorded attributes in place, and undoes whatever the block does to them."""
        with _installing:
            present = [dict(vars(module)) for module in self.modules.values()]
            try:
                self._set(list(map(_copied, self._attributes)))
                if modes != self.modes and len(set(modes)) == 1:
                    self.model.train(modes[0])  # a model may override this, to keep parts frozen
                else:
                    for module, training in zip(self.modules.values(), modes, strict=True):
                        module.training = training
                yield
            finally:
                self._set(present)

    def substitute(self, replacements: Mapping[int, Tensor]) -> None:
        """Replaces the installed parameters and buffers, found by their ids, so ties hold."""
        for module in self.modules.values():
            for table in (exporting.own_parameters(module), exporting.own_buffers(module)):
                table.update({key: replacements.get(id(t), t) for key, t in table.items()})

    def _set(self, attributes: list[dict[str, Any]]) -> None:
        for module, wanted in zip(self.modules.values(), attributes, strict=True):
            vars(module).update(wanted)
            for name in vars(module).keys() - wanted.keys():
                del vars(module)[name]


def _copied(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {k: copy.copy(v) if type(v) in _CONTAINERS else v for k, v in attributes.items()}
