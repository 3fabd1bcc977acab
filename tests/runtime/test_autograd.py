"""A compiled graph takes part in autograd as eager code does."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import torch2xla
from tests.helpers import compile_strict, on_xla
from torch2xla import FallbackWarning

either_entry = pytest.mark.parametrize(
    "compile_", [torch2xla.wrap, lambda fn: torch.compile(fn, backend="xla_jax")]
)


@pytest.mark.parametrize(
    ("compile_", "is_plain_first"),
    [
        (torch2xla.wrap, False),
        (torch2xla.wrap, True),
        (partial(torch.compile, backend="xla_jax"), True),
    ],
)
def test_a_tangent_is_kept(compile_, is_plain_first):
    def fn(x):
        return x.sin() * x

    run, x = compile_(fn), torch.randn(4)
    if is_plain_first:
        with on_xla():
            run(x)
    with forward_ad.dual_level(), pytest.warns(FallbackWarning, match="tangent"):
        dual = forward_ad.make_dual(x, torch.ones(4))
        assert_close(*(tuple(forward_ad.unpack_dual(f(dual))) for f in (run, fn)))
    with on_xla():
        assert_close(run(x), fn(x))


def test_retain_graph_after_an_ordinary_step():
    def outcome(run):
        run(x).sum().backward()
        y = run(x)
        losses = y.square().mean(), y.abs().mean()
        return [torch.autograd.grad(loss, model[0].weight, retain_graph=True) for loss in losses]

    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(5, 4)
    # A view of the input among the results keeps AOTAutograd's own wrappers in use.
    for fn in (model, lambda x: (model(x), x[1:])):
        compiled = compile_strict(fn)
        with on_xla():
            actual = outcome(compiled if fn is model else lambda x, run=compiled: run(x)[0])
        assert_close(actual, outcome(model))


@either_entry
def test_what_leads_only_to_an_unused_result_gets_no_gradient(compile_):
    trunk, used, spare = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 2)
    run = compile_(lambda x: (used(y := trunk(x)) * 0, spare(y)))
    with on_xla():
        run(torch.randn(3, 4))[0].sum().backward()
    assert spare.weight.grad is None and spare.bias.grad is None
    assert not used.weight.grad.any() and not trunk.weight.grad.any()


class RoundThrough(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad)


@either_entry
def test_func_grad_uses_a_functions_own_backward(compile_):
    gradient = torch.func.grad(lambda w: (RoundThrough.apply(w) * 3).sum())
    with pytest.warns(FallbackWarning, match="RoundThrough"):
        assert_close(compile_(gradient)(torch.randn(5)), torch.full((5,), 3.0))
    torch.compiler.reset()
    with on_xla():
        assert_close(compile_(torch.func.grad(torch.sum))(torch.randn(5)), torch.ones(5))
