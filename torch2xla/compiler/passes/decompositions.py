"""Which decomposition rewrites an op that has no converter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch2xla._compat import _torch
from torch2xla.compiler.passes import transformer
from torch2xla.graph.ops import op_name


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


# These have no converter and no padding rule, and their parts have both.
_PADDED_IN_PARTS = """
    _batch_norm_no_update _batch_norm_with_update_functional _euclidean_dist
    _native_multi_head_attention _transformer_encoder_layer_fwd _weight_norm_interface
    _weight_norm_interface_backward addr channel_shuffle dist norm renorm rot90
    rrelu_with_noise_backward soft_margin_loss soft_margin_loss_backward
"""


def before_padding() -> dict[Any, Callable[..., Any]]:
    """What to decompose while sizes are still symbolic, where torch can guard on them."""
    packets = (getattr(torch.ops.aten, name, None) for name in _PADDED_IN_PARTS.split())
    ops = (
        op for packet in packets for op in _torch.overloads_of(packet) if not _torch.is_mutable(op)
    )
    return {op: function for op in ops if (function := find_decomposition(op))}
