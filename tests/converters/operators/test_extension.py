"""Users' own ops, converters and autograd functions."""

import jax.numpy as jnp
import pytest
import torch

import torch2xla
from tests.helpers import assert_matches_eager, compile_strict, counted, on_xla
from torch2xla.converters import TABLE
from torch2xla.errors import FallbackWarning


@pytest.fixture(autouse=True)
def own_converters(monkeypatch):
    monkeypatch.setattr(TABLE, "custom", {})


@torch.library.custom_op("torch2xla_tests::stretch", mutates_args=())
def stretch(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
    return x * factor


stretch.register_fake(lambda x, factor=2.0: torch.empty_like(x))
stretch.register_autograd(
    lambda ctx, grad: (stretch(grad, ctx.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)


def test_a_custom_op_runs_on_xla_forward_and_backward():
    @torch2xla.register_converter(torch.ops.torch2xla_tests.stretch.default)
    def _(ctx, x, factor):
        assert (ctx.platform, ctx.out.shape) == ("cpu", (3,))
        return x * factor

    x = torch.randn(3, requires_grad=True)
    assert_matches_eager(lambda x: stretch(x.sin()) + stretch(x, 3.0), x, grad=True)


def test_a_converter_reaches_a_graph_that_had_fallen_back():
    x, compiled = torch.randn(3), compile_strict(lambda x: stretch(x + 1), strict=False)
    with pytest.warns(FallbackWarning, match="stretch"), counted() as grown:
        torch.testing.assert_close(compiled(x), (x + 1) * 2)
    assert list(grown.fallback_ops) == ["torch2xla_tests.stretch.default"]

    torch2xla.register_converter(stretch)(lambda ctx, x, factor: x * factor)
    with on_xla():
        torch.testing.assert_close(compiled(x), (x + 1) * 2)


def test_an_override_replaces_a_compiled_and_cached_op(tmp_path):
    x, compiled = torch.randn(3), compile_strict(lambda x: x.sin(), cache_dir=tmp_path)
    torch.testing.assert_close(compiled(x), x.sin())
    for replacement, expected in ((jnp.cos, x.cos()), (jnp.tanh, x.tanh())):
        torch2xla.register_converter(torch.ops.aten.sin.default)(lambda ctx, x, f=replacement: f(x))
        with on_xla():
            torch.testing.assert_close(compiled(x), expected)


def test_an_override_replaces_a_decomposition():
    torch2xla.register_converter(torch.ops.aten.deg2rad.default)(lambda ctx, x: -x)
    with on_xla():
        assert compile_strict(lambda x: x.deg2rad())(torch.ones(1)).item() == -1


def test_a_result_of_the_wrong_shape_is_refused():
    torch2xla.register_converter(stretch)(lambda ctx, x, factor: x[:1])
    with pytest.raises(torch2xla.Error, match=r"stretch.*float32\[1\].*float32\[3\]"):
        compile_strict(lambda x: stretch(x))(torch.randn(3))


def test_only_operators_can_be_registered():
    with pytest.raises(torch2xla.Error, match="needs a torch operator"):
        torch2xla.register_converter(torch.sin)


class RoundStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(x)
        ctx.limit = limit
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() < ctx.limit), None


def test_a_custom_autograd_function_keeps_its_own_gradient():
    x = torch.linspace(-2, 2, 7, requires_grad=True)
    assert_matches_eager(lambda x: RoundStraightThrough.apply(x * 1.1, 1.0).exp(), x, grad=True)
