"""A torch model as a Flax NNX module."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any

import jax
import torch
from flax import nnx
from jax import Array, lax
from torch import Tensor, nn

from torch2xla._compat._torch import exporting
from torch2xla.errors import Error, explain, user_line
from torch2xla.interop.arrays import to_array, to_tensor
from torch2xla.interop.composites import is_composite, members, model_state
from torch2xla.interop.jax_function import ModelFunction, checked_key
from torch2xla.module import unwrap
from torch2xla.runtime.weights import fetch_all


class Frozen(nnx.Variable):
    """A parameter with `requires_grad=False`, which optimizers of `nnx.Param` leave alone."""


class Part(nnx.Module):
    """The variables and children of one torch module."""

    def __init__(self, module: nn.Module, made: dict[int, Any]) -> None:
        made[id(module)] = self
        # The attribute that Flax's train() and eval() set.
        self.deterministic = not module.training
        state = {**exporting.own_parameters(module), **exporting.own_buffers(module)}
        for name, tensor in state.items():
            if tensor is not None:
                if id(tensor) not in made:
                    made[id(tensor)] = _variable(_variable_type(module, name), tensor, name)
                self._add(name, made[id(tensor)])
        for name, child in exporting.own_children(module).items():
            self._add(name, made[id(child)] if id(child) in made else _part(child, made))

    def _add(self, name: str, value: Any) -> None:
        if name in vars(self) or name in ("set_attributes", "set_view", "write_back"):
            cause = f"The model has a member named {name!r}, which its Flax module needs itself."
            raise Error(explain(cause, user_line(), "Rename it, or use to_jax."))
        setattr(self, name, value)

    def __getitem__(self, key: int | str) -> Any:
        if isinstance(key, int):
            return list(self)[key]
        return getattr(self, key)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, key) for key in sorted(filter(str.isdigit, vars(self)), key=int))

    def set_view(self, deterministic: bool | None = None, **others: Any) -> dict[str, Any]:
        """Lets `nnx.view` choose the mode.

        Args:
          deterministic: True for torch's eval mode, and False for its train mode.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        return others


class NumberedPart(Part):
    """A Sequential or a ModuleList, whose members' paths Flax spells as a list's: with ints."""

    _pytree__has_int_keys = True


def _part(module: nn.Module, made: dict[int, Any]) -> Part:
    tables = exporting.own_parameters, exporting.own_buffers, exporting.own_children
    names = [name for table in tables for name in table(module)]
    return (NumberedPart if names and all(map(str.isdigit, names)) else Part)(module, made)


class Composite(nnx.Module):
    """The parts of a quantized weight."""

    def __init__(self, kind: Any, tensor: Tensor, name: str) -> None:
        for member, part in members(tensor).items():
            setattr(self, member, _variable(kind, part, f"{name}.{member}"))


def _variable(kind: Any, tensor: Tensor, name: str) -> Any:
    return Composite(kind, tensor, name) if is_composite(tensor) else kind(to_array(tensor, name))


def _variable_type(module: nn.Module, name: str) -> Any:
    if name not in exporting.own_parameters(module):
        return nnx.BatchStat
    return nnx.Param if exporting.own_parameters(module)[name].requires_grad else Frozen


class TorchModel(Part):
    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        function = ModelFunction(model, args, kwargs)
        function.check_example()
        self._function = function
        self.rngs = nnx.Rngs(dropout=torch.initial_seed() % 2**31)
        super().__init__(function.snapshot.model, {})

    def __call__(
        self, *args: Any, rngs: nnx.Rngs | None = None, rng_key: Array | None = None, **kwargs: Any
    ) -> Any:
        """The model's result. In train mode it draws a key from `rngs`, or else its own."""
        snapshot = self._function.snapshot
        modes = tuple(not self._at(path).deterministic for path in snapshot.modules)
        params = {name: _value(self._at(name)) for name in snapshot.parameters}
        buffers = {name: _value(self._at(name)) for name in snapshot.buffers}

        def key() -> Array:
            if rng_key is not None:
                return checked_key(rng_key)
            return (self.rngs if rngs is None else rngs)["dropout"]()

        result, updates = self._function(params, buffers, args, kwargs, key, modes)
        for name, value in updates.items():
            self._at(name)[...] = value
        return result

    def write_back(self, model: nn.Module) -> None:
        """Copies every parameter and buffer into the torch model's own tensors."""
        model, snapshot = unwrap(model), self._function.snapshot
        parameters, buffers, _ = model_state(model)
        tensors = {**parameters, **buffers}
        theirs = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        ours = {name: self._at(name)[...].shape for name in snapshot.specs}
        for name in (*ours, *theirs):
            if ours.get(name) != theirs.get(name):
                cause = (
                    f"{name} has the shape {ours.get(name)} in the Flax module, "
                    f"and {theirs.get(name)} in this model."
                )
                raise Error(explain(cause, user_line(), "Pass the model that to_flax converted."))
        fetch_all()  # else values that a device still holds would later overwrite these
        with torch.no_grad():
            for name, tensor in tensors.items():
                tensor.copy_(to_tensor(jax.device_get(self._at(name)[...])))

    def _at(self, path: str) -> Any:
        return reduce(getattr, path.split("."), self) if path else self


def _value(variable: Any) -> Array:
    return lax.stop_gradient(variable[...]) if isinstance(variable, Frozen) else variable[...]
