"""The ops that CUDA tracing emits, called on CPU tensors: tracing needs only their metadata."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.converters.layers.parity import assert_parity, compiled, outputs_and_gradients, randn

aten = torch.ops.aten


def plain(q, k, v, bias=None, diagonal=None, scale=None):
    """Attention in float32, with a causal mask from that diagonal. Masked rows give zeros."""
    mask = torch.zeros(q.shape[2], k.shape[2]) if bias is None else bias.float()
    if diagonal is not None:
        mask = mask.masked_fill(torch.ones(mask.shape[-2:]).tril(diagonal) == 0, -math.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        tensors = (t.float() for t in (q, k, v))
        out = F.scaled_dot_product_attention(*tensors, mask, scale=scale, enable_gqa=True)
    return out.to(q.dtype)


def inputs(queries, keys, key_heads=4, dtype=torch.float32):
    k = randn(2, key_heads, keys, 8, dtype=dtype)
    return randn(2, 4, queries, 8, dtype=dtype), k, k.flip(2).sin()


def bias_with_empty_row(queries, keys, dtype=torch.float32):
    bias = randn(2, 4, queries, keys, dtype=dtype)
    bias[0, :, 1] = -math.inf
    return bias


def flash(q, k, v, p=0.0):
    return aten._scaled_dot_product_flash_attention(q, k, v, p, True)[0]


def efficient(q, k, v, bias=None, p=0.0):
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, p, True, scale=0.3)[0]


def cudnn(q, k, v, bias=None, p=0.0):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, p)[0]


@pytest.mark.parametrize("queries", [3, 7])
def test_flash_aligns_its_causal_mask_bottom_right(queries):
    assert_parity(flash, *inputs(queries, 5, 2), reference=lambda *a: plain(*a, None, 5 - queries))


def test_efficient_aligns_top_left_and_gives_the_bias_a_gradient():
    args = *inputs(3, 5), bias_with_empty_row(3, 5)
    assert_parity(efficient, *args, reference=lambda *a: plain(*a, 0, 0.3))


def test_efficient_pads_its_logsumexp():
    def logsumexp(q, k, v):
        return aten._scaled_dot_product_efficient_attention(q, k, v, None, True, scale=1.0)[1]

    def reference(q, k, v):
        return F.pad((q @ k.mT).logsumexp(-1), (0, 29), value=math.inf)

    assert_parity(logsumexp, *inputs(3, 5), grad=False, reference=reference)


def test_cudnn_with_a_bias():
    bias = bias_with_empty_row(3, 5)
    assert_parity(lambda *a: cudnn(*a, bias), *inputs(3, 5), reference=lambda *a: plain(*a, bias))


def test_lower_level_ops_put_positions_before_heads():
    def attention(*tensors):
        tensors = [t.transpose(1, 2) for t in tensors]
        window = {"window_size_left": 1, "window_size_right": 0}
        outs = (
            aten._efficient_attention_forward(*tensors, *[None] * 5, 0.0, 2, True),
            aten._flash_attention_forward(*tensors, None, None, 3, 5, 0.0, False, False, **window),
        )
        return [out[0].transpose(1, 2) for out in outs]

    def reference(*tensors):
        too_early = torch.full((3, 5), -math.inf).tril()
        return plain(*tensors, None, 2), plain(*tensors, too_early, 2)

    assert_parity(attention, *inputs(3, 5), reference=reference)


@pytest.mark.parametrize("op", [flash, efficient, cudnn])
def test_backward_drops_what_forward_dropped(op):
    # With the identity for values, the output is the weights after dropout.
    q, k, _ = inputs(8, 8)
    v = torch.eye(8).repeat(2, 4, 1, 1)
    fast = compiled(lambda *a: op(*a, p=0.25))
    (weights,), grads = outputs_and_gradients(fast, (q, k, v), True)
    settings = {flash: (None, 0), efficient: (None, 0, 0.3), cudnn: ()}[op]
    kept = (weights != 0) / 0.75

    def reference(q, k, values):
        return (plain(q, k, v, *settings) * kept) @ values

    torch.testing.assert_close(
        ([weights], grads), outputs_and_gradients(reference, (q, k, v), True)
    )
    assert 0.65 < (weights != 0).sum() / (plain(q, k, v, *settings) != 0).sum() < 0.85
    assert not torch.equal(fast(*(t.clone().requires_grad_() for t in (q, k, v))), weights)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(training):
    def normalise(op, x, weight, bias, mean, var):
        mean, var = mean.detach().clone(), var.detach().clone()
        return op(x, weight, bias, mean, var, training, 0.1, 1e-5)[0], mean, var

    args = randn(3, 2, 4, 5), randn(2), randn(2) * 2, randn(2) - 1, randn(2).exp()
    assert_parity(
        lambda *a: normalise(aten.cudnn_batch_norm, *a),
        *args,
        reference=lambda *a: normalise(aten.native_batch_norm, *a),
    )


def test_batch_norm_backward():
    x, grad, weight = randn(3, 2, 4), randn(3, 4, 2).mT, randn(2)
    _, mean, rstd = aten.native_batch_norm(x, weight, None, None, None, True, 0.1, 1e-5)
    saved = weight, None, None, mean, rstd
    assert_parity(
        lambda x, grad: aten.cudnn_batch_norm_backward(x, grad, *saved, 1e-5, torch.empty(0)),
        x,
        grad,
        grad=False,
        reference=lambda x, g: aten.native_batch_norm_backward(
            g, x, *saved, True, 1e-5, [True] * 3
        ),
    )


def test_fused_lstm_cell():
    def reference(from_input, from_hidden, memory, *biases):
        i, f, g, o = (from_input + from_hidden + sum(biases)).chunk(4, 1)
        memory = f.sigmoid() * memory + i.sigmoid() * g.tanh()
        return o.sigmoid() * memory.tanh(), memory

    args = randn(2, 12), randn(2, 12).cos(), randn(2, 3), randn(12), randn(12).cos()
    assert_parity(lambda *a: aten._thnn_fused_lstm_cell(*a)[:2], *args, reference=reference)
