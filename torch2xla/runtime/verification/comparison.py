"""Tells a wrong result from one that is only rounded differently."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch2xla._compat._torch import pytree

# The share of a value, or of a typical value, by which one op's results may differ.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-5}
_TF32_TOLERANCE = 5e-3
# The share of its norm by which a whole graph's result may differ.
_GRAPH_TOLERANCE = 1e-2
# How many times further than a rounding of the inputs moves torch's own result XLA's may lie.
_NOISE_MARGIN = 30
_NOISE_TRIALS = 6

# For a seed, torch's own result with other roundings. It shows how much cancellation costs.
Disturbed = Callable[[int], Tensor]


@dataclass(frozen=True)
class Difference:
    elements: int
    of: int
    largest: float
    index: tuple[int, ...]
    expected: Any
    actual: Any

    def __str__(self) -> str:
        return (
            f"{self.elements} of {self.of} elements differ, by up to {self.largest:.3g}: "
            f"at {list(self.index)} PyTorch gives {self.expected:.9g} and XLA {self.actual:.9g}."
        )


def same_random_state() -> Any:
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return torch.random.fork_rng(devices=cards)


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    if dtype.to_real() == torch.float32 and device.type == "cuda":
        return _TF32_TOLERANCE
    return _TOLERANCES.get(dtype.to_real()) or 4 * torch.finfo(dtype).eps


def op_difference(
    actual: Tensor, expected: Tensor, disturbed: Disturbed, pointwise: bool
) -> Difference | None:
    error = _error(actual, expected)
    share = tolerance(expected.dtype, expected.device)
    if share and error.any():
        sizes = _wide(expected).abs().nan_to_num(0, 0, 0)
        # Masks hold huge values, which say nothing of how exact the others should be.
        typical = sizes[sizes < math.sqrt(torch.finfo(expected.dtype).max)].mean().nan_to_num(0)
        allowed = share * (sizes + typical) + torch.finfo(expected.dtype).tiny
        error = error.where(error > allowed, 0)
        for seed in range(_NOISE_TRIALS):
            if not error.any():
                break
            noise = _NOISE_MARGIN * _error(disturbed(seed), expected).nan_to_num(0, 0, 0).max()
            # At a step, as in floor, the least disturbance would excuse any error.
            noise = noise.clamp(max=100 * share * typical) if pointwise else noise
            error = error.where(error > allowed + noise, 0)
    return _describe(error, actual, expected) if error.any() else None


def graph_difference(actual: Tensor, expected: Tensor, disturbed: Disturbed) -> Difference | None:
    """Roundings add up through a graph, so this looks only for gross errors."""
    error = _error(actual, expected)
    share = max(_GRAPH_TOLERANCE, tolerance(expected.dtype, expected.device))
    sizes = _wide(expected).abs().nan_to_num(0, 0, 0)
    excess = error.norm() - share * sizes.norm() - torch.finfo(torch.float32).tiny * error.numel()
    noises = (_error(disturbed(seed), expected).norm() for seed in range(_NOISE_TRIALS))
    if excess <= 0 or any(excess <= _NOISE_MARGIN * noise for noise in noises):
        return None
    return _describe(error, actual, expected)


def rounded_otherwise(values: Any, generator: torch.Generator) -> Any:
    """Each float moved by about one rounding."""

    def moved(x: Tensor) -> Tensor:
        if x.layout != torch.strided or not (x.is_floating_point() or x.is_complex()):
            return x
        steps = torch.randint(-1, 2, x.shape, generator=generator, device="cpu").to(x.device)
        result = (_wide(x) * (1 + steps.double() * torch.finfo(x.dtype).eps)).to(x.dtype)
        return torch.empty_like(x).copy_(result.where(_wide(result).isfinite(), x))

    return pytree.tree_map_only(Tensor, moved, values)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _error(actual: Tensor, expected: Tensor) -> Tensor:
    """Zero where the two agree, on NaN too, and infinite where only one is finite."""
    a, b = _wide(actual), _wide(expected)
    if not (expected.is_floating_point() or expected.is_complex()):
        return (a - b).abs().clamp(min=1).where(actual != expected, 0)
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).where(~same, 0)


def _describe(error: Tensor, actual: Tensor, expected: Tensor) -> Difference:
    index = tuple(map(int, torch.unravel_index(error.argmax(), error.shape))) if error.ndim else ()
    values = expected[index].item(), actual[index].item()
    return Difference(int(error.count_nonzero()), error.numel(), float(error.max()), index, *values)
