"""How far a compiled model's results are from eager's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# A gradient below this share of the largest may be only rounding, as that of a key's bias is.
NEGLIGIBLE = 1e-3


def largest_error(actual: Any, expected: Any) -> float:
    """Over all output tensors. A wrong shape, dtype, NaN or infinity counts as infinite."""
    ours, theirs = tensors_in(actual), tensors_in(expected)
    if not theirs or [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return math.inf
    return max(map(_error, ours, theirs))


def _error(actual: Tensor, expected: Tensor) -> float:
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    scale = expected.nan_to_num(0, 0, 0).abs().max()
    return ((actual - expected)[~same].abs().max() / scale).nan_to_num(math.inf, math.inf).item()


def gradient_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest of each tensor's own. In norms, since one ReLU at zero moves single entries."""
    sizes = torch.stack([grad.norm() for grad in expected])
    misses = torch.stack([(a - b).norm() for a, b in zip(actual, expected, strict=True)])
    errors = misses / sizes.clamp(min=NEGLIGIBLE * sizes.max())
    return errors.nan_to_num(math.inf, math.inf).max().item()


def tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    if not isinstance(output, (Mapping, tuple, list)):
        return []
    items = output.values() if isinstance(output, Mapping) else output
    return [tensor for item in items for tensor in tensors_in(item)]
