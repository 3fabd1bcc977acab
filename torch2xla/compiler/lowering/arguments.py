"""Shapes a node's arguments for its converter. Type promotion is stated here, once."""

from __future__ import annotations

import inspect
from functools import cache, reduce
from typing import Any

import torch
from jax import Array
from torch import fx

from torch2xla._compat import _torch
from torch2xla.converters.dtypes import cast, jax_dtype, widened
from torch2xla.converters.registry import Converter
from torch2xla.graph.ops import arguments
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of, tensor_specs

_PLACEMENT = {"dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking"}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@cache
def operand_names(converter: Converter, op: Any) -> tuple[str, ...]:
    """The arguments that take part in type promotion."""
    if not converter.promote or not isinstance(op, _torch.OpOverload):
        return ()
    return tuple(
        argument.name
        for argument in _torch.schema_arguments(op)
        if ("Tensor" in argument.type or "number" in argument.type)
        and argument.name not in converter.keep
    )


def converter_arguments(
    converter: Converter, node: fx.Node, lookup: Any, default_dtype: torch.dtype | None
) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments, with `lookup(input node)` for each input.

    Without torch's `default_dtype`, they are not promoted.
    """
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lookup)
    if not isinstance(node.target, _torch.OpOverload):
        return list(args), dict(kwargs)
    schema = _torch.schema_arguments(node.target)
    given = {**dict(zip((argument.name for argument in schema), args, strict=False)), **kwargs}
    parameters = converter.signature.parameters
    positional = [p for p in parameters.values() if p.kind in _POSITIONAL][1:]
    last_given = max(
        (i for i, a in enumerate(schema) if a.name in given and not a.keyword_only), default=-1
    )

    by_position, by_name = {}, {}
    for i, (name, _, default, keyword_only) in enumerate(schema):
        value = given.get(name, default)
        value = list(value) if isinstance(value, list) else value
        if not keyword_only:
            if i <= last_given or (i < len(positional) and _is_required(positional[i])):
                by_position[name] = value
        elif name in parameters:
            if name in given or _is_required(parameters[name]):
                by_name[name] = value
        elif name not in _PLACEMENT and (isinstance(value, Array) or value != default):
            by_name[name] = value

    if default_dtype and (operands := operand_names(converter, node.target)):
        convert = _promotion(converter, node, operands, default_dtype)
        for group in (by_position, by_name):
            group.update({name: convert(group[name]) for name in operands if name in group})
    return list(by_position.values()), by_name


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is inspect.Parameter.empty


def _promotion(
    converter: Converter, node: fx.Node, operands: tuple[str, ...], default_dtype: torch.dtype
) -> Any:
    if converter.promote == "operands":
        named = arguments(node)
        dtype = jax_dtype(_common_dtype([named[name] for name in operands], default_dtype))
    else:
        dtype = jax_dtype(next(tensor_specs(spec_of(node))).dtype)
    compute = widened(dtype) if converter.promote is True else dtype

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [convert(item) for item in value]
        if value is None:
            return None
        # Like torch, round a tensor to the result's dtype first, but give a scalar full width.
        return cast(cast(value, dtype) if getattr(value, "ndim", 0) else value, compute)

    return convert


def _common_dtype(operands: list[Any], default_dtype: torch.dtype) -> torch.dtype:
    """torch.result_type over any number of operands."""
    flat: list[Any] = []
    fx.node.map_aggregate(fx.node.map_arg(operands, spec_of), flat.append)

    def stand_in(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return torch.empty((1,) if value.ndim else (), dtype=value.dtype, device="meta")
        if isinstance(value, ScalarSpec):
            return value.kind(1)
        return value if isinstance(value, (int, float, complex)) else 1

    def join(a: Any, b: Any) -> torch.Tensor:
        shape = (1,) if getattr(a, "ndim", 0) or getattr(b, "ndim", 0) else ()
        return torch.empty(shape, dtype=torch.result_type(a, b), device="meta")

    with _torch.neutral_dispatch():
        values = [stand_in(value) for value in flat if value is not None]
        values.sort(key=lambda value: not isinstance(value, torch.Tensor))
        dtype = reduce(join, values, values[0]).dtype
    # The live default may have changed, if this is a compile in the background.
    has_floats = any(isinstance(v, torch.Tensor) and v.dtype.is_floating_point for v in values)
    return default_dtype if dtype.is_floating_point and not has_floats else dtype
