"""Each form that a convolution takes on the CPU gives eager's values and gradients."""

import pytest
import torch
from torch import nn

from tests.helpers import assert_matches_eager
from torch2xla.converters.spatial import convolution_products

LAYERS = {
    "pointwise": lambda: nn.Conv2d(4, 6, 1),
    "strided pointwise": lambda: nn.Conv2d(4, 6, 1, 2, padding=1),
    "patches": lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 3)),
    "flipped gradient": lambda: nn.Conv2d(4, 6, (3, 2), 1, (0, 4), (2, 3)),
    "transposed as flipped": lambda: nn.ConvTranspose2d(4, 6, (3, 2), 1, (3, 0), 1, dilation=2),
    "tiles": lambda: nn.Conv2d(4, 6, 4, 4),
    "grouped": lambda: nn.Conv2d(4, 6, 3, groups=2),
    "multiplier": lambda: nn.Conv2d(4, 8, 3, groups=4),
    "flat depthwise": lambda: nn.Conv2d(4, 4, (3, 5), 1, (2, 2), (2, 1), groups=4),
    "strided depthwise": lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=4),
    "long kernel": lambda: nn.Conv2d(4, 2, (12, 1), 2, 3),
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
    "transposed past a window": lambda: nn.ConvTranspose2d(4, 2, (12, 2), 1, 1, 2, dilation=3),
    "transposed depthwise": lambda: nn.ConvTranspose2d(4, 4, 3, 1, 1, groups=4),
}


@pytest.mark.parametrize("name", LAYERS)
def test_matches_eager(name):
    x = torch.randn(2, 4, 9, 10, dtype=torch.float64, requires_grad=True)
    assert_matches_eager(LAYERS[name]().double(), x, grad=True)


@pytest.mark.parametrize(("batch", "stride"), [(6, 1), (11, 1), (12, 2), (11, 2)])
def test_a_large_batch_is_cut_into_chunks(monkeypatch, batch, stride):
    monkeypatch.setattr(convolution_products, "PATCH_BYTES", 60_000)
    x = torch.randn(batch, 4, 9, 10, dtype=torch.float64, requires_grad=True)
    assert_matches_eager(nn.Conv2d(4, 6, 3, stride, 1).double(), x, grad=True)


def test_nan_does_not_wrap_round_to_the_next_row():
    x = torch.randn(1, 4, 5, 5)
    x[0, :, 2, 4] = torch.nan
    with torch.no_grad():
        assert_matches_eager(nn.Conv2d(4, 4, 3, padding=1, groups=4), x)


def test_a_transposed_convolution_of_integers():
    def spread(x, weight):
        return nn.functional.conv_transpose2d(x, weight, None, (2, 3), (1, 0), (1, 2), groups=2)

    assert_matches_eager(spread, torch.randint(9, (2, 4, 5, 3)), torch.randint(9, (4, 3, 3, 2)))
