"""The fused inference paths of torch's own transformer modules."""

import pytest
import torch
from torch import nn

from tests.converters.layers.parity import assert_parity, randn

PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_encoder_layer(norm_first):
    activation, mask = ("gelu", CAUSAL) if norm_first else ("relu", None)
    layer = nn.TransformerEncoderLayer(
        8, 2, 12, activation=activation, batch_first=True, norm_first=norm_first
    ).eval()
    assert_parity(lambda x: layer(x, mask, PADDING), randn(2, 5, 8), grad=False)


@torch.no_grad()
def test_multi_head_attention():
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def attend(x):
        return [
            attention(x, x, x, PADDING),
            attention(x, x, x, attn_mask=CAUSAL, average_attn_weights=False),
            attention(x, x, x, need_weights=False)[0],
        ]

    assert_parity(attend, randn(2, 5, 8), grad=False)
