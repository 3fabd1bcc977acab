"""A call's arguments and results, as flat tensors and the structure around them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax import Array, tree_util
from torch import Tensor

from torch2xla.errors import Error, explain, user_line
from torch2xla.generation.cache_arrays import is_cache, returned

CONSTANTS = (type(None), bool, int, float, complex, str)


@dataclass(frozen=True)
class Structure:
    """A pytree without its arrays. Any other leaf is part of the structure."""

    tree: Any
    # For each leaf, None where an array goes, or else the constant's type and value.
    leaves: tuple[tuple[type, Any] | None, ...]

    def fill(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        return self.tree.unflatten(next(remaining) if c is None else c[1] for c in self.leaves)


def is_array(value: Any) -> bool:
    return isinstance(value, (Array, np.ndarray, np.generic, Tensor, jax.ShapeDtypeStruct))


def split(tree: Any) -> tuple[list[Any], Structure]:
    leaves, definition = tree_util.tree_flatten(tree)
    constants = tuple(None if is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
    return list(filter(is_array, leaves)), Structure(definition, constants)


def split_call(args: Any, kwargs: Any) -> tuple[list[Any], Structure]:
    arrays, structure = split((tuple(args), dict(kwargs)))
    for kind, _ in filter(None, structure.leaves):
        if kind.__hash__ is None:
            cause = f"A {kind.__name__} cannot be an argument of a JAX function."
            remedy = "Pass arrays and constants, in tuples, lists and dicts."
            raise Error(explain(cause, user_line(), remedy))
    return arrays, structure


def example_call(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, (tuple, list)) or not isinstance(kwargs or {}, Mapping):
        cause = "args must be a tuple of example arguments, and kwargs a dict."
        raise Error(explain(cause, user_line(), "For keywords alone, pass args=() and kwargs=."))
    return tuple(args), dict(kwargs or {})


def plain(value: Any) -> Any:
    """A model's result in built-in containers, which JAX and other processes understand."""
    if isinstance(value, (Tensor, *CONSTANTS)):
        return value
    if isinstance(value, torch.SymInt):
        return torch.scalar_tensor(value, dtype=torch.int64)  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, tuple):
        items = map(plain, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if is_cache(value):
        return returned(value)
    cause = f"The model returns a {type(value).__name__}, which JAX cannot hold."
    remedy = "Return tensors and constants, in tuples, lists, dicts and dataclasses."
    raise Error(explain(cause, user_line(), remedy))
