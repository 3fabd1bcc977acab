import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from tests.converters.layers.parity import assert_parity, randn


def visible(batch, head, query, key):
    """A sliding window that leaves the first query nothing."""
    return (key < query) & (query - key < 4)


def reference(q, k, v, slopes):
    k, v = (t.repeat_interleave(2, 1) for t in (k, v))
    query, key = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).tanh() + slopes[:, None, None] * (key - query)
    mask = visible(0, 0, query, key)
    return scores.masked_fill(~mask, -1e30).softmax(-1) * mask @ v


@pytest.mark.parametrize("grad", [False, True])
def test_matches_plain_attention(grad, monkeypatch):
    # torch allows gradients only on accelerators, though it traces them the same anywhere.
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    mask = flex.create_block_mask(visible, None, None, 6, 7, device="cpu")

    def attend(q, k, v, slopes):
        def score_mod(score, batch, head, query, key):
            return score.tanh() + slopes[head] * (key - query)

        return flex.flex_attention(q, k, v, score_mod, mask, enable_gqa=True)

    args = randn(2, 4, 6, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 4), randn(4)
    assert_parity(attend, *args, grad=grad, reference=reference)
