"""Activations stay channels last between the CPU's convolutions, and no result shows it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2xla
from tests.helpers import assert_matches_eager, on_xla

CLOSE = {"atol": 2e-4, "rtol": 2e-4}

# Every size of the activation is 6, so a wrong axis gives wrong values and no error.
BETWEEN = {
    "reductions": lambda x: (
        (x - x.amax(1, keepdim=True) + x.mean((0, 2), keepdim=True)) * x.sum(3)[..., None],
        x.argmax(1),
        x.argmin(2),
        x.amin((0, 3)),
        (x > 0).any(2),
    ),
    "moves": lambda x: (
        torch.cat([x[:, 4:], x.flip(2)[:, :4]], 1) + F.pad(x[..., ::2], (1, 2)) + x.transpose(1, 3),
        x.split([2, 4], 3),
        x.roll((1, 2), (1, 2)),
        x.permute(0, 2, 3, 1).cumsum(1),
    ),
    "views": lambda x: (
        x.flatten(2).softmax(2).view_as(x) + x.view(6, 2, 3, 6, 6).transpose(1, 2).reshape(x.shape),
        x.view(6, 6, 2, 3, 6).sum(3),
        x.flatten(1),
    ),
    "layers": lambda x: (
        F.max_pool2d(x, (3, 1), 1, (1, 0)) + F.avg_pool2d(x, (1, 3), 1, (0, 1)),
        F.batch_norm(x, None, None, training=True),
        F.group_norm(F.silu(x), 2),
        F.interpolate(x, scale_factor=(2, 1)),
    ),
}


class Sandwich(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.between, self.last = nn.Conv2d(3, 6, 3), between, nn.Conv2d(6, 5, 1)

    def forward(self, x):
        hidden, *others = self.between(self.first(x))
        return self.last(hidden), others


@pytest.mark.parametrize("name", BETWEEN)
def test_ops_between_convolutions(name):
    x = torch.randn(6, 3, 8, 8, requires_grad=True)
    assert_matches_eager(Sandwich(BETWEEN[name]), x, grad=True, **CLOSE)


def test_depthwise_gradients():
    windows = [
        {"stride": 2, "padding": 1},
        {"stride": (1, 3), "padding": (0, 4)},
        {"dilation": 2, "stride": (2, 1), "padding": 1},
    ]

    def convolutions(x, weight):
        flat = F.conv1d(x[:, :, 0], weight[:, :, 0], stride=2, groups=4)
        return flat, [F.conv2d(x, weight, groups=4, **window) for window in windows]

    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((2, 4, 8, 9), (4, 1, 3, 2)))
    assert_matches_eager(convolutions, x, weight, grad=True, **CLOSE)


def block():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Tanh()),
        *(nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.Conv2d(16, 64, 3, 4), nn.Conv2d(64, 8, 1)),
    )


def test_batch_statistics_of_a_large_activation():
    assert_matches_eager(block(), torch.randn(2, 3, 40, 32), grad=True, **CLOSE)


@torch.no_grad()
def test_frozen_weights_at_changing_sizes():
    model = block().eval()
    fast = torch2xla.wrap(model, freeze=True, cache_dir=False)
    with on_xla():
        for size in ((20, 18), (27, 21), (25, 22)):
            x = torch.randn(1, 3, *size)
            torch.testing.assert_close(fast(x), model(x), check_stride=True, **CLOSE)


@torch.no_grad()
def test_no_activation_is_transposed_between_layers():
    model = nn.Sequential(nn.Conv2d(3, 7, 3), nn.ReLU(), nn.Conv2d(7, 5, 3))
    code = str(torch2xla.explain(model, torch.randn(2, 3, 11, 11), stablehlo=True))
    transposes = [line for line in code.splitlines() if "stablehlo.transpose" in line]
    assert "tensor<2x9x9x7xf32>" in code
    assert transposes and not any("-> tensor<2x7x9x9x" in line for line in transposes)
