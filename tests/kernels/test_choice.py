"""What the kernels take, and what they leave."""

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2xla
from tests.helpers import assert_matches_eager, compile_strict, counted, on_xla
from torch2xla.converters import TABLE
from torch2xla.kernels import calls

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.norm = nn.LayerNorm(32)

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (2, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.norm(F.gelu(self.out(mixed)) + x)


@torch.no_grad()
def test_a_block_is_four_calls_and_nothing_else(kernel_calls, compiled_programs):
    assert_matches_eager(Block(), torch.randn(2, 40, 32), **CLOSE)
    names = ["matrix_product", "attention", "matrix_product", "normalization"]
    assert [call.name for call in kernel_calls] == names
    text = compiled_programs[0].as_text()
    assert " fusion(" not in text and " copy(" not in text


@torch.no_grad()
def test_mixed_lengths_take_few_programs_and_tell_the_kernels_their_sizes(kernel_calls):
    model = Block()
    fast = torch2xla.wrap(model, strict=True)
    with on_xla() as grown:
        for length in (200, 250, *range(10, 250, 7)):
            x = torch.randn(1, length, 32)
            torch.testing.assert_close(fast(x), model(x), **CLOSE)
    assert grown.xla_compiles == 2
    assert all(any(x.dtype == "int64" for x in call.inputs) for call in kernel_calls[4:])


@torch.no_grad()
def test_a_weight_that_changes_is_read_anew(kernel_calls):
    model, x = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Linear(8, 16)), torch.randn(1, 8, 10, 10)
    fast = torch2xla.wrap(model, strict=True)
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x), **CLOSE)
        for weight in model.parameters():
            weight.numpy()[...] *= -2
    assert len(kernel_calls) == 2


def test_a_value_that_is_read_again_stays_out_of_an_ending():
    def function(x, w):
        y = x @ w
        later = y.sin()
        return y.relu(), (x @ w.T) * later + (x @ w * 2).view(4, -1).sum(), (x @ w.exp()).square()

    assert_matches_eager(function, torch.randn(16, 16), torch.randn(16, 16), atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("op", [torch.ops.aten.relu.default, torch.ops.aten.mm.default])
def test_a_users_converter_wins(op, monkeypatch):
    monkeypatch.setattr(TABLE, "custom", {})
    torch2xla.register_converter(op)(lambda ctx, x, *_: x * 0 + 7)
    with on_xla():
        y = compile_strict(lambda x: (x @ x).relu())(torch.randn(16, 16))
    assert torch.equal(y, torch.full_like(y, 7))


def test_other_routes_use_no_kernel(monkeypatch):
    monkeypatch.setattr(calls.Call, "run", lambda call: pytest.fail(call.name))
    model, x = Block(), torch.randn(2, 40, 32)
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    with torch.no_grad(), counted() as grown:
        for options in ({"kernels": False}, {"mesh": mesh}):
            fast = torch2xla.wrap(Block(), strict=True, **options)
            fast.load_state_dict(model.state_dict())
            torch.testing.assert_close(fast(x), model(x), **CLOSE)
    assert grown.xla_calls == 2
    function, *state = torch2xla.to_jax(model, (x,))
    assert "custom_call" not in jax.jit(function).lower(*state, x.numpy()).as_text()
