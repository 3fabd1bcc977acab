"""A repeated block is lowered once, and each repeat has its own weights, draws and checks."""

import pytest
import torch
from torch import nn

import torch2xla
from tests.capture.test_blocks import Layer, stack
from tests.helpers import assert_matches_eager, compile_strict, on_xla
from torch2xla.compiler.lowering.walker import Walker


@pytest.fixture
def lowered(monkeypatch):
    """The ops that converters were called for."""
    ops, convert = [], Walker._convert

    def noted(self, node, values):
        ops.append(node.target)
        return convert(self, node, values)

    monkeypatch.setattr(Walker, "_convert", noted)
    return ops


def test_forward_and_backward_are_each_lowered_once(lowered):
    model = nn.Sequential(nn.Linear(8, 8), *stack(count=5))
    assert_matches_eager(model, torch.randn(2, 8), grad=True)
    assert lowered.count(torch.ops.aten.sin.default) == 1
    assert lowered.count(torch.ops.aten.cos.default) == 1


def test_an_optimizers_update_is_lowered_once_for_each_shape(lowered):
    model = stack(count=5)
    step = torch2xla.train_step(
        model, torch.optim.Adam(model.parameters()), lambda m, x: m(x).sum()
    )
    with on_xla():
        step(torch.randn(2, 8))
    assert lowered.count(torch.ops.aten.sqrt.default) == 4


@torch.no_grad()
def test_each_repeat_draws_its_own_numbers(lowered):
    class Noisy(Layer):
        def forward(self, x):
            return torch.stack([x[1], x[2], x[3], torch.rand_like(super().forward(x[0]))])

    with on_xla():
        draws = compile_strict(stack(Noisy))(torch.zeros(4, 8))
    assert (
        lowered.count(torch.ops.aten.stack.default) + lowered.count(torch.ops.aten.cat.default) == 1
    )
    assert len(draws.unique()) == draws.numel()


@torch.no_grad()
def test_a_bad_index_in_a_later_repeat_raises(lowered):
    class Picking(Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("order", torch.randperm(8))

        def forward(self, x):
            return super().forward(x).index_select(1, self.order)

    model, x = stack(Picking), torch.randn(2, 8)
    fast = compile_strict(model)
    with on_xla():
        torch.testing.assert_close(fast(x), model(x))
    assert lowered.count(torch.ops.aten.index_select.default) == 1
    model[2].order[3] = 8
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        fast(x)
