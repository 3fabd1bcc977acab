"""Made-up inputs of other sizes, for `torch2xla check`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch2xla.tools.cli.models import Inputs

# A batch, and a share of each length. No length grows, since a table of positions may end there.
_SIZES = ((2, 11 / 16), (3, 14 / 16))
# The dimensions that have a length. A spectrogram's is fixed.
_LENGTHS = {"input_ids": [-1], "decoder_input_ids": [-1], "input_values": [-1]}
_SIDES = {"pixel_values": [-2, -1]}


def other_sizes(model: nn.Module, first: Inputs) -> Iterator[tuple[Inputs, Any]]:
    """Inputs that the model takes in eager, each with eager's result."""
    for batch, share in _SIZES:
        # The most that can change: many models have one image size, and some one batch size.
        for rows, dims in (
            (batch, _LENGTHS | _SIDES),
            (batch, _LENGTHS),
            (batch, {}),
            (1, _LENGTHS),
        ):
            inputs = {key: _resized(x, rows, dims.get(key, []), share) for key, x in first.items()}
            if all(inputs[key].shape == x.shape for key, x in first.items()):
                continue
            try:
                expected = model(**inputs)
            except Exception:  # a model says in its own way that a size does not suit it
                continue
            yield inputs, expected
            break


def _resized(x: Tensor, rows: int, dims: list[int], share: float) -> Tensor:
    shape = [rows, *x.shape[1:]]
    for dim in dims:
        shape[dim] = round(shape[dim] * share)
    if x.is_floating_point():
        return torch.randn(shape)
    ids = x[0, torch.randint(x.shape[-1] - 1, shape)]
    ids[:, -1] = x[0, -1]  # the end token, at which some heads pool
    return ids
