"""Tensor subclasses that are made of plain tensors, as torchao's quantized weights are.

JAX gets the parts, as they are stored. A trace puts the subclass together again, so that its own
code says what to do with them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torch2xla.errors import UnsupportedError, explain, user_line


def is_composite(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def members(composite: Any) -> dict[str, Tensor]:
    return {name: getattr(composite, name) for name in composite.__tensor_flatten__()[0]}


def parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Its plain tensors, under names such as `0.weight.scale`."""
    if not is_composite(tensor):
        return {name: tensor}
    nested = (parts(f"{name}.{member}", inner) for member, inner in members(tensor).items())
    return {path: part for found in nested for path, part in found.items()}


def assembled(name: str, like: Any, values: Mapping[str, Tensor]) -> Tensor:
    """The inverse of `parts`, from other values."""
    if not is_composite(like):
        return values[name]
    if like.requires_grad:
        cause = f"{name} is a trainable {type(like).__name__}, whose parts have no gradients."
        remedy = "Freeze it with requires_grad_(False), or convert the model with plain weights."
        raise UnsupportedError(explain(cause, user_line(), remedy))
    inner = {m: assembled(f"{name}.{m}", part, values) for m, part in members(like).items()}
    return like.__tensor_unflatten__(inner, like.__tensor_flatten__()[1], like.shape, like.stride())


def model_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Tensor]]:
    """The plain parameters, the plain buffers, and the composites.

    The parts of a composite count as buffers, since `jax.grad` takes no integers.
    """
    parameters: dict[str, Tensor] = dict(model.named_parameters())
    buffers = dict(model.named_buffers())
    composites = {name: t for name, t in {**parameters, **buffers}.items() if is_composite(t)}
    for name, tensor in composites.items():
        (parameters if name in parameters else buffers).pop(name)
        buffers.update(parts(name, tensor))
    return parameters, buffers, composites
