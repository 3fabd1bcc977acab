"""Each form that a float16 or bfloat16 product takes on the CPU, and what it costs in memory."""

import pytest
import torch
from torch import nn

from tests.helpers import assert_matches_eager, on_xla
from torch2xla import explain

# One unit in bfloat16's last place, for sums taken in another order.
ROUNDING = {"rtol": 2**-7, "atol": 2**-7}


@pytest.mark.parametrize("rows", [1, 2, 32])
@torch.no_grad()
def test_matches_eager(rows):
    def both_layouts(x, weight, bias):
        return nn.functional.linear(x, weight, bias), x @ weight.T.contiguous()

    x, weight, bias = (torch.randn(size).bfloat16() for size in [(rows, 96), (160, 96), (160,)])
    weight[3, 5], weight[7, 0] = torch.nan, torch.inf
    assert_matches_eager(both_layouts, x, weight, bias, **ROUNDING)


def test_gradients_of_a_layer():
    operands = [torch.randn(size).bfloat16().requires_grad_() for size in [(32, 96), (160, 96)]]
    assert_matches_eager(lambda x, weight: x @ weight.T, *operands, grad=True, **ROUNDING)


def test_attention_and_its_gradients():
    operands = [torch.randn(1, 2, 32, 8).bfloat16().requires_grad_() for _ in range(3)]
    attention = nn.functional.scaled_dot_product_attention
    assert_matches_eager(lambda *qkv: attention(*qkv), *operands, grad=True, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 32])
@torch.no_grad()
def test_weights_are_not_all_widened_at_once(rows, dtype):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).to(dtype)
    with on_xla():
        report = explain(model, torch.randn(rows, 256).to(dtype)).to_dict()
    one_wide_weight = 256 * 256 * 4
    assert report["graphs"][0]["programs"][0]["temporary_bytes"] < 2 * one_wide_weight
