import copy
import runpy
import subprocess
import sys
import tempfile

import jax.numpy as jnp
import pytest
import torch
from torch import nn

import torch2xla
from tests.helpers import compile_strict, on_xla
from tests.interop.common import small_convnet, tiny_bert
from torch2xla.converters import TABLE
from torch2xla.runtime.verification.verify import VerificationError

aten = torch.ops.aten
SLOPE = 1.702


@pytest.fixture(autouse=True)
def own_converters(monkeypatch, tmp_path):
    monkeypatch.setattr(TABLE, "custom", {})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    TABLE.generation += 1


def failure(function, *args):
    with pytest.raises(VerificationError) as caught:
        function(*args)
    return caught.value


def assert_reproduces(error):
    TABLE.custom.clear()
    with pytest.raises(AssertionError, match=r"not (close|equal)"):
        runpy.run_path(error.script)


class Layer(nn.Module):
    def __init__(self, is_odd_one):
        super().__init__()
        self.norm, self.linear, self.is_odd_one = nn.LayerNorm(8), nn.Linear(8, 8), is_odd_one

    def forward(self, x):
        y = self.linear(self.norm(x))
        if self.is_odd_one:
            y = nn.functional.gelu(y)
        return x + y.tanh()


def logistic(x):
    return 1 / (1 + jnp.exp(-x))


@pytest.mark.slow
def test_a_wrong_converter_is_named_in_twelve_layers_and_the_script_reproduces_it():
    model, x = nn.Sequential(*(Layer(i == 9) for i in range(12))), torch.randn(4, 8)
    compiled = compile_strict(model, verify=True)
    with on_xla():
        torch.testing.assert_close(compiled(x), model(x))

    @torch2xla.register_converter(aten.gelu.default)
    def _(ctx, x, approximate="none"):
        return x * logistic(SLOPE * x)

    error = failure(compiled, x)
    assert (error.op, error.module) == ("aten.gelu.default", "9")
    assert 1e-3 < error.largest_error < 0.03
    for part in (
        "aten.gelu.default in 9",
        "test_verify.py",
        "y = nn.functional.gelu(y)",
        error.script,
    ):
        assert part in str(error)
    run = subprocess.run([sys.executable, error.script], capture_output=True, text=True)
    assert run.returncode == 1 and "Tensor-likes are not close" in run.stderr, run.stderr
    assert f"difference: {error.largest_error:.6f}"[:-2] in run.stderr


def test_a_wrong_backward_op_and_a_wrong_view():
    torch2xla.register_converter(aten.tanh_backward.default)(lambda ctx, grad, y: grad * (1 - y))
    out = compile_strict(lambda x: x.tanh(), verify=True)(torch.randn(4, requires_grad=True))
    error = failure(out.sum().backward)
    assert error.op == "aten.tanh_backward.default" and "x.tanh()" in str(error)
    assert_reproduces(error)

    torch2xla.register_converter(aten.t.default)(lambda ctx, x: x)
    error = failure(compile_strict(lambda x: x.t() + 1, verify=True), torch.randn(3, 3))
    assert error.op == "aten.t.default"
    assert_reproduces(error)


@pytest.mark.slow
def test_the_script_for_a_custom_op_needs_none_of_the_users_files():
    @torch.library.custom_op("verify_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_fake(lambda x: torch.empty_like(x))
    torch2xla.register_converter(doubled)(lambda ctx, x: x * 3)
    error = failure(compile_strict(lambda x: doubled(x), verify=True), torch.ones(2))
    run = subprocess.run([sys.executable, error.script], capture_output=True, text=True)
    assert "Tensor-likes are not close" in run.stderr, run.stderr


def test_a_fault_of_the_whole_program_is_found_and_commits_nothing():
    @torch2xla.register_converter(aten.neg.default)
    def _(ctx, x):
        return -x if ctx.node.args[0].op == "placeholder" else x

    def step(x, total):
        total += -x.exp()

    total = torch.zeros(3)
    error = failure(compile_strict(step, verify=True), torch.ones(3), total)
    assert error.op is None and "whole program" in str(error) and not total.any()
    assert_reproduces(error)


def test_writes_happen_once_and_draws_are_those_of_an_unverified_run():
    def outcome(model, **options):
        torch.manual_seed(1)
        compile_strict(model, **options)(torch.randn(4, 3, 8, 8)).square().sum().backward()
        return model.state_dict(), [p.grad for p in model.parameters()], torch.rand(1)

    model = small_convnet().append(nn.Dropout())
    expected = outcome(copy.deepcopy(model))
    with on_xla():
        torch.testing.assert_close(outcome(model, verify=True), expected, rtol=0, atol=0)


def test_no_false_alarm_for_cancellation_ties_fallbacks_or_new_sizes():
    def awkward(x):
        centred = (x * 1e3 - (x * 1e3).mean()).sum()
        ranks = x.round().topk(2).values + torch.empty_like(x[:, :2]).fill_(1)
        return centred, ranks, x.bfloat16().softmax(-1), x.log(), x[x > 0].sum() / x.shape[0]

    compiled = compile_strict(awkward, strict=False, dynamic=True, verify=True)
    with pytest.warns(UserWarning):
        for rows in (300, 5):
            x = torch.randn(rows, 7)
            torch.testing.assert_close(compiled(x)[1:], awkward(x)[1:], equal_nan=True)


def test_a_bad_index_raises_as_in_eager():
    with pytest.raises(IndexError):
        compile_strict(nn.Embedding(3, 2), verify=True)(torch.tensor([3]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_false_alarm_in_a_twelve_layer_bert_and_its_gradients(dtype):
    model = tiny_bert(num_hidden_layers=12).to(dtype)
    with on_xla():
        out = compile_strict(model, verify=True)(torch.randint(50, (2, 9)))
        out.last_hidden_state.float().square().mean().backward()
