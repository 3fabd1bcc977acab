"""A Flax NNX module as a torch module."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import torch
from flax import nnx
from jax import Array
from torch import nn

from torch2xla.errors import Error, explain, user_line
from torch2xla.interop.arrays import to_tensor
from torch2xla.interop.torch_function import from_jax


class FlaxModel(nn.Module):
    """Each `nnx.Param` is a parameter, and all other state is a buffer, under its Flax path."""

    def __init__(self, module: nnx.Module) -> None:
        super().__init__()
        if not isinstance(module, nnx.Module) or not callable(module):
            cause = (
                f"from_flax needs a callable flax.nnx.Module, and got a {type(module).__name__}."
            )
            remedy = "For a Linen module, use from_jax(module.apply)."
            raise Error(explain(cause, user_line(), remedy))
        state = nnx.state(module)
        self._paths: list[tuple[str, ...]] = []
        for path, variable in nnx.to_flat_state(state):
            for inner, array in jax.tree.leaves_with_path(variable):
                # A variable's own value adds one step, and a container in it adds more.
                steps = [jax.tree_util.keystr((step,), simple=True) for step in inner[1:]]
                self._register((*map(str, path), *steps), array, isinstance(variable, nnx.Param))

        trained, evaluated = nnx.clone(module), nnx.clone(module)
        trained.train()
        evaluated.eval()
        given, *modes = (nnx.graphdef(m) for m in (module, evaluated, trained))
        layout = jax.tree.map(lambda x: x if _is_key(x) else 0, state)  # keeps no weights alive
        self._in_modes = [from_jax(partial(_call, mode, layout)) for mode in modes]
        # Until train() or eval() is called, each Flax layer keeps the mode that it has.
        self._function: Callable[..., Any] = from_jax(partial(_call, given, layout))
        super().train(given != modes[False] or given == modes[True])

    def _register(self, path: tuple[str, ...], array: Any, is_parameter: bool) -> None:
        path = tuple(step.replace(".", "_") for step in path)
        owner: nn.Module = self
        for step in path[:-1]:
            if step not in dict(owner.named_children()):
                owner.add_module(_free(owner, step), nn.Module())
            owner = owner.get_submodule(step)
        tensor = to_tensor(_data(array))
        if is_parameter:
            trainable = tensor.is_floating_point() or tensor.is_complex()
            owner.register_parameter(_free(owner, path[-1]), nn.Parameter(tensor, trainable))
        else:
            owner.register_buffer(_free(owner, path[-1]), tensor)
        self._paths.append(path)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._function = self._in_modes[mode]
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        state = []
        for path in self._paths:
            value: Any = self
            for step in path:
                value = getattr(value, step)
            state.append(value)
        # Autograd keeps the inputs for the backward pass, and buffers are about to change.
        inputs = [t if isinstance(t, nn.Parameter) else t.clone() for t in state]
        result, updates = self._function(inputs, args, kwargs)
        with torch.no_grad():
            for tensor, update in zip(state, updates, strict=True):
                if update is not None:
                    tensor.copy_(update)
        return result


def _call(graph: Any, layout: Any, state: list[Array], args: Any, kwargs: Any) -> Any:
    """The module's result, and for each array of its state the new value, or None."""
    expected, tree = jax.tree.flatten(layout)
    before = [
        jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if _is_key(like) else x
        for x, like in zip(state, expected, strict=True)
    ]
    module = nnx.merge(graph, jax.tree.unflatten(tree, before))
    result = module(*args, **kwargs)
    # Whatever the call added, such as sown intermediates, has no tensor to go to.
    now = dict(nnx.to_flat_state(nnx.state(module)))
    after = jax.tree.leaves([now[path] for path, _ in nnx.to_flat_state(layout)])
    pairs = zip(after, before, strict=True)
    return result, [None if new is old else _data(new) for new, old in pairs]


def _free(owner: nn.Module, name: str) -> str:
    if hasattr(owner, name):
        cause = f"The Flax module has a member named {name!r}, which torch.nn.Module needs itself."
        raise Error(explain(cause, user_line(), "Rename it."))
    return name


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)


def _data(array: Any) -> Array:
    return jax.random.key_data(array) if _is_key(array) else jnp.asarray(array)
