"""The shapes that a JAX function returns, for tensors whose sizes may be symbolic."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from torch2xla.converters.dtypes import jax_dtype

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: pow}
_FUNCTIONS = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": torch.sym_max,
    "min": torch.sym_min,
}

Shapes = list[tuple[list[Any], Any]]


def result_shapes(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Shapes:
    """Each result's shape and dtype."""
    varying = {str(n): n for t in tensors for n in t.shape if isinstance(n, torch.SymInt)}
    if varying:
        try:
            return _symbolic(function, tensors, varying)
        except Exception:
            # The function needs real sizes. Reading them makes Dynamo trace once for each.
            pass
    results = _evaluate(function, tensors, int)
    return [(list(result.shape), result.dtype) for result in results]


def _evaluate(function: Callable[..., Any], tensors: Sequence[Tensor], size: Any) -> Any:
    arrays = (jax.ShapeDtypeStruct(tuple(map(size, t.shape)), jax_dtype(t.dtype)) for t in tensors)
    return jax.eval_shape(function, *arrays)


def _symbolic(function: Any, tensors: Sequence[Tensor], varying: dict[str, Any]) -> Shapes:
    names = [f"n{i}" for i in range(len(varying))]
    variables = dict(zip(varying, jax.export.symbolic_shape(", ".join(names)), strict=True))
    sizes = dict(zip(names, varying.values(), strict=True))

    def value(node: Any) -> Any:
        match node:
            case ast.Constant(number):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](value(left), value(right))  # type: ignore[operator]
        return _FUNCTIONS[node.func.id](*map(value, node.args))  # type: ignore[operator]

    def in_torch(size: Any) -> Any:
        # Their printed form is the only public view into JAX's size expressions.
        return value(ast.parse(str(size).replace("^", "**"), mode="eval").body)

    results = _evaluate(function, tensors, lambda n: variables.get(str(n), n))
    return [(list(map(in_torch, result.shape)), result.dtype) for result in results]
