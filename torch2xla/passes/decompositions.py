"""Which decomposition rewrites an op that has no converter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch2xla._compat import _torch
from torch2xla.graph.ops import op_name
from torch2xla.passes import transformer


def _weight_norm_backward(
    grad: Tensor, direction: Tensor, gain: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = direction / norm
    grad_gain = (grad * unit).sum_to_size(gain.shape)
    grad_direction = gain / norm * (grad - unit * grad_gain)
    return grad_direction.to(direction.dtype), grad_gain.to(gain.dtype)


# For ops that torch does not decompose. They are named by strings, as versions differ in their ops.
_OWN: dict[str, Callable[..., Any]] = {
    "aten._add_relu.Scalar": lambda a, b, alpha=1: torch.add(a, b, alpha=alpha).relu(),
    "aten._add_relu.Tensor": lambda a, b, alpha=1: torch.add(a, b, alpha=alpha).relu(),
    "aten._native_multi_head_attention.default": transformer.multi_head_attention,
    "aten._transformer_encoder_layer_fwd.default": transformer.encoder_layer,
    "aten._weight_norm_interface_backward.default": _weight_norm_backward,
}


def find_decomposition(op: Any) -> Callable[..., Any] | None:
    if function := _OWN.get(op_name(op)) or _torch.decomposition_table.get(op):
        return function
    return op.decompose if _torch.is_composite(op) else None
