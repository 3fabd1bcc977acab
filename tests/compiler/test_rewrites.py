"""Rewrites and CPU-tuned forms give eager's answers."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_matches_eager, compile_strict, on_xla
from tests.training.loops import Twins, language_loss, sgd, tiny_llama
from torch2xla.converters.attention import cpu
from torch2xla.kernels import attention
from torch2xla.runtime import segment


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_padding_before_a_convolution():
    def fn(x, w, depthwise, long):
        return (
            F.conv2d(F.pad(x, (0, 1, 2, 0)), w, stride=2, padding=1),
            F.conv2d(F.pad(x, (0, 2, 1, 1)), depthwise, groups=4),
            F.conv2d(F.pad(x, (1, 5)), long, stride=2),
            F.conv2d(F.pad(x, (1, 1), value=3.0), w),
            F.conv2d(F.pad(x, (-1, 1)), w),
        )

    weights = randn(6, 4, 3, 3), randn(4, 1, 3, 3), randn(2, 4, 1, 12)
    assert_matches_eager(fn, randn(2, 4, 8, 9), *weights, grad=True)


def test_repeated_key_heads():
    def fn(q, k, v):
        def repeat(x, axis):
            shape = [2, 2, 5, 8]
            shape.insert(axis, 3)
            return x.unsqueeze(axis).expand(shape).reshape(2, 6, 5, 8)

        # Only the first repeats each head beside itself.
        return [F.scaled_dot_product_attention(q, repeat(k, a), repeat(v, a)) for a in (2, 1)]

    assert_matches_eager(fn, randn(2, 6, 4, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8), grad=True)


def test_a_padded_step_repeats_no_key_head(monkeypatch):
    heads = []

    call = attention.Attention.call

    def noting(self, *args):
        heads.append(self.key.value.shape[1])
        return call(self, *args)

    monkeypatch.setattr(attention.Attention, "call", noting)
    twins = Twins(tiny_llama(num_key_value_heads=2, use_cache=False), sgd, language_loss)
    batches = [(torch.randint(64, (2, length)),) for length in (11, 14)]
    for (ids,) in batches:
        torch._dynamo.maybe_mark_dynamic(ids, 1)
    assert twins.run(batches).xla_compiles == 1
    assert heads == [2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_table_of_sines_is_computed_once(dtype):
    def rotated(angles, *heads):
        table = angles.sin()
        return [x * table[:, None] for x in heads]

    angles = torch.tensor([[-0.0, 0.0, 1.0, -2.0], [torch.nan, torch.inf, 3.0, 4.0]], dtype=dtype)
    inputs, before = (angles, *torch.ones(2, 2, 5, 4, dtype=dtype)), set(segment._runners)
    with on_xla():
        actual = compile_strict(rotated)(*inputs)
    torch.testing.assert_close(actual, rotated(*inputs), equal_nan=True)
    assert actual[0][0, 0, :2].signbit().tolist() == [True, False]
    [runner] = set(segment._runners) - before
    [(_, program)] = runner.programs.items()
    assert program.executable.compiled.as_text().count(" sine(") == 1


@pytest.mark.parametrize("scores", [1, 300])
def test_attention_in_blocks(monkeypatch, scores):
    monkeypatch.setattr(cpu, "BLOCK_SCORES", scores)

    def fn(q, k, v, masks):
        attend = F.scaled_dot_product_attention
        return [attend(q, k, v, m, is_causal=m is None, enable_gqa=True) for m in masks]

    masks = [None, torch.rand(5, 6) > 0.3, torch.randn(4, 4, 1, 6, dtype=torch.float64)]
    inputs = randn(4, 4, 5, 8), randn(4, 2, 6, 8), randn(4, 2, 6, 8)
    assert_matches_eager(fn, *inputs, masks, grad=True)


def test_one_long_head_in_blocks_of_queries(monkeypatch):
    monkeypatch.setattr(cpu, "BLOCK_SCORES", 1)
    monkeypatch.setattr(cpu, "ROW_SCORES", 1)

    def fn(q, k, v, masks):
        return [F.scaled_dot_product_attention(q, k, v, m, enable_gqa=True) for m in masks]

    masks = [None, torch.rand(75, 6) > 0.6, torch.randn(1, 2, 1, 6, dtype=torch.float64)]
    inputs = randn(1, 2, 75, 8), randn(1, 1, 6, 8), randn(1, 1, 6, 8)
    assert_matches_eager(fn, *inputs, masks, grad=True)


def test_few_rows_by_a_weight():
    def fn(x, w, b):
        return F.linear(x[:1], w, b), F.linear(x, w, b), F.linear(x, w)

    assert_matches_eager(fn, randn(4, 8), randn(32, 8), randn(32), grad=True)


def test_dropout_masks_are_uniform_and_independent():
    run = compile_strict(lambda x: (F.dropout(x, 0.3) != 0, F.dropout(x, 0.3) != 0))
    with on_xla():
        (a, other_site), (next_call, _) = run(torch.ones(512, 512)), run(torch.ones(512, 512))
    noise = 5 / 512  # five standard errors of a correlation
    assert abs(a.float().mean() - 0.7) < noise / 2
    for b in (other_site, next_call, a.roll(1, 0), a.roll(1, 1), a.roll(256, 0)):
        assert abs(torch.corrcoef(torch.stack([a, b]).flatten(1).float())[0, 1]) < noise
