"""torch.export's dynamic dimensions as JAX's symbolic ones."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import sympy
import torch
from torch import Tensor

from torch2xla._compat import _torch
from torch2xla._compat._torch import exporting, pytree
from torch2xla.errors import Error, explain, user_line
from torch2xla.generation import cache_arrays
from torch2xla.graph.ops import placeholders
from torch2xla.interop.observer import WholeOps
from torch2xla.interop.snapshot import Snapshot
from torch2xla.interop.trace import explained
from torch2xla.interop.trees import plain, split


class DimensionRules(_torch.NumberRules):
    """Arithmetic on JAX's symbolic sizes, which Python's max and min cannot compare."""

    maximum = staticmethod(jax.core.max_dim)
    minimum = staticmethod(jax.core.min_dim)
    pow_by_natural = staticmethod(operator.pow)
    to_dtype = staticmethod(lambda value, dtype: value * 1.0)


@dataclass(frozen=True)
class Dimensions:
    # The example's tensors as fake ones with symbolic sizes.
    arguments: Sequence[Tensor]
    bindings: dict[sympy.Basic, Any]


def dimensions(snapshot: Snapshot, args: Any, kwargs: Any, dynamic_shapes: Any) -> Dimensions:
    """Lets torch.export check that the model really takes every size that was asked for."""
    forms = cache_arrays.forms_in((args, kwargs))

    def with_caches(model: Any, *call: Any) -> Any:
        return cache_arrays.as_caches(cache_arrays.packed(model, call, forms))

    # torch.export would take a tensor that is passed twice for one input.
    args, kwargs = pytree.tree_map_only(Tensor, _distinct, cache_arrays.as_tuples((args, kwargs)))
    with explained(), snapshot.installed(snapshot.modes), WholeOps():
        if forms:
            snapshot.model.register_forward_pre_hook(with_caches, prepend=True, with_kwargs=True)
        snapshot.model.register_forward_hook(lambda _, __, result: split(plain(result))[0])
        try:
            program = torch.export.export(
                snapshot.model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
        except exporting.UserError as error:
            cause = "dynamic_shapes does not fit this model and these examples."
            raise Error(explain(cause, user_line(), str(error).strip())) from None
    inputs = placeholders(program.graph)[-program.call_spec.in_spec.num_leaves :]
    fakes = program.call_spec.in_spec.unflatten([node.meta.get("val") for node in inputs])
    arguments = split(fakes)[0]

    sizes = [n.node.expr for x in arguments for n in x.shape if isinstance(n, torch.SymInt)]
    symbols = sorted({symbol for size in sizes for symbol in size.free_symbols}, key=str)
    if not symbols:
        return Dimensions((), {})
    names = [_name(arguments[0], symbol) for symbol in symbols]
    if len(set(names)) < len(names):
        names = list(map(str, symbols))
    constraints = []
    for symbol, name in zip(symbols, names, strict=True):
        limits = program.range_constraints[symbol]
        # torch reasons as if every size were at least 2, and still accepts 1.
        if limits.lower > 2:
            constraints.append(f"{name} >= {limits.lower}")
        if isinstance(limits.upper, sympy.Integer):
            constraints.append(f"{name} <= {limits.upper}")
    variables = jax.export.symbolic_shape(", ".join(names), constraints=constraints)
    return Dimensions(arguments, dict(zip(symbols, variables, strict=True)))


def _distinct(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _name(fake: Tensor, symbol: sympy.Symbol) -> str:
    """The name of the symbol's Dim, which JAX's errors then use."""
    name = exporting.dimension_name(fake, symbol)
    return name if name and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) else str(symbol)
