"""Tensors' strides, against the dense arrays that XLA takes and gives."""

from __future__ import annotations

from torch import Tensor

from torch2xla.errors import Error, explain, user_line
from torch2xla.graph.spec import TensorSpec, dense_strides


def check_matches(tensor: Tensor, spec: TensorSpec) -> None:
    if tensor.shape != spec.shape or tensor.dtype != spec.dtype or tensor.layout != spec.layout:
        cause = (
            f"A {tensor.layout} {tensor.dtype}{list(tensor.shape)} tensor arrived where torch "
            f"traced a {spec.layout} {spec.dtype}{list(spec.shape)} one."
        )
        remedy = "If a custom op made it, correct that op's fake implementation."
        raise Error(explain(cause, user_line(), remedy))


def is_dense(spec: TensorSpec) -> bool:
    """Whether the tensor fills its storage exactly, in some order."""
    sizes = zip(spec.shape, spec.stride, dense_strides(spec.shape, spec.dim_order), strict=True)
    has_gaps = any(size > 1 and wanted != actual for size, wanted, actual in sizes)
    return not (has_gaps or spec.offset or spec.numel == 0)


def spread(values: Tensor, spec: TensorSpec) -> Tensor:
    """Lays values out with strides that leave gaps or overlap."""
    offset = spec.offset or 0
    span = 1 + sum((n - 1) * step for n, step in zip(spec.shape, spec.stride, strict=True))
    result = values.new_zeros(offset + (span if spec.numel else 0))
    result.as_strided_(spec.shape, spec.stride, offset)
    distinct = tuple(slice(None if step else 1) for step in spec.stride)
    result[distinct] = values[distinct]
    return result
