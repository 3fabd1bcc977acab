"""Derivatives of any order are eager's, and a result that is not used adds nothing to them."""

import copy
import warnings
import weakref
from functools import partial

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, functional, grad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torch2xla
from tests.helpers import compile_strict, counted, on_xla
from torch2xla import FallbackWarning

pytestmark = pytest.mark.filterwarnings("ignore::torch2xla.FallbackWarning")

compiled = partial(torch.compile, backend="xla_jax", fullgraph=True)


def penalised(run, x):
    x = x.clone().requires_grad_()
    y = run(x)
    (slope,) = grad(y.sum(), x, create_graph=True)
    return y.mean() + slope.square().sum()


def assert_same_training(model, loss_of, compile_=torch2xla.wrap, batches=(5,)):
    twin, run = copy.deepcopy(model), compile_(model)
    for x in (torch.randn(size, 4) for size in batches):
        with counted() as grown:
            loss_of(run, x).backward()
        assert grown.xla_calls >= 2 and not grown.fallback_ops
        loss_of(twin, x).backward()
        grads = ([p.grad for p in m.parameters()] for m in (model, twin))
        assert_close(*grads, rtol=1e-4, atol=1e-4)
        assert_close(model.state_dict(), twin.state_dict())


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 1))


def test_a_penalty_warns_once_at_changing_sizes_and_from_a_warm_cache():
    for _ in range(2):
        torch.compiler.reset()
        with warnings.catch_warnings(record=True, action="always") as caught, counted() as grown:
            model = nn.Sequential(Calling(lambda self, x: self.layer(x), mlp()))
            assert_same_training(model, penalised, batches=(5, 7, 6))
        assert [w.category for w in caught].count(FallbackWarning) == 1
        assert grown.torch_calls == 3
    assert grown.cache_hits and not grown.xla_compiles


class Calling(nn.Module):
    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(self, x)


class Odd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y * x


def with_constants(self, x):
    with torch.no_grad():
        scale = self.layer(x).cos()
    return checkpoint(self.layer, Odd.apply(x * scale) * x.detach(), use_reentrant=False)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Calling(with_constants, nn.Linear(4, 4)),
        lambda: Calling(lambda self, x: self.layer(*self.layer(x))[0], nn.GRU(4, 4)),
        lambda: nn.Sequential(
            nn.BatchNorm1d(4, affine=False), nn.utils.spectral_norm(nn.Linear(4, 4))
        ),
    ],
)
def test_a_penalty_through(layer):
    def loss_of(run, x):
        x = x.clone().requires_grad_()
        real, fake = run(x), run(x.cos())  # the second call writes the buffers again
        return fake.mean() + grad(real.square().sum(), x, create_graph=True)[0].square().sum()

    assert_same_training(mlp(layer()), loss_of)


def test_third_order_and_meta_learning():
    def physics(run, x):
        u = run(x := x.clone().requires_grad_())
        for _ in range(3):
            (u,) = grad(u.sum(), x, create_graph=True)
        return u.square().sum()

    def adapted(run, x):
        weights = dict(run.named_parameters())
        slopes = grad(run(x).square().mean(), list(weights.values()), create_graph=True)
        stepped = {name: w - 0.1 * s for (name, w), s in zip(weights.items(), slopes, strict=True)}
        return torch.func.functional_call(run, stepped, x.cos()).square().mean()

    for loss_of in (physics, adapted):
        assert_same_training(mlp(), loss_of)


@pytest.mark.parametrize("by_intermediate", [False, True])
def test_a_penalty_inside_the_compiled_code(by_intermediate):
    def penalty(self, x):
        x = self.layer[0](x) if by_intermediate else x.requires_grad_()
        y = self.layer(x)
        return y.mean() + grad(y, x, torch.ones_like(y), create_graph=True)[0].square().sum()

    assert_same_training(Calling(penalty, mlp()), lambda run, x: run(x.clone()))


def test_checkpointing_around_compiled_code_still_frees_its_input():
    def loss_of(run, x):
        def region(x):
            inputs.append(weakref.ref(x := x.sin()))
            return run(x)

        def checkpointed(x):
            y = checkpoint(region, x, use_reentrant=False)
            assert inputs[-1]() is None
            return y

        inputs = []
        run(x.clone().requires_grad_().sin())  # tracing holds its examples for a while
        return penalised(checkpointed, x)

    assert_same_training(mlp(), loss_of)


def test_a_penalty_on_a_device():
    wrap = partial(torch2xla.wrap, device=jax.devices("cpu")[1])
    assert_same_training(mlp(nn.BatchNorm1d(4)), penalised, wrap)


# All but the first keep AOTAutograd's own wrappers.
GRAPHS = {
    "plain": lambda x, z: ((x * z).sin(), z.log()),
    "view of an input": lambda x, z: ((x * z).sin(), z.log(), x[1:]),
    "views of a result": lambda x, z: ((y := (x * z).sin())[:2], z.log(), y[1:]),
    "written input": lambda x, z: (x.mul_(z).sin(), z.log()),
    "error check": lambda x, z: (torch.linalg.inv((x * z).exp().diag()), z.log()),
}


@pytest.mark.parametrize("kind", GRAPHS)
def test_every_kind_of_graph(kind):
    fn, run = GRAPHS[kind], compiled(GRAPHS[kind])
    x, z = (torch.rand(3, dtype=torch.float64).add(1).requires_grad_() for _ in range(2))
    assert torch.autograd.gradgradcheck(lambda x, z: run(x * z, z), (x, z), check_batched_grad=True)

    def outcome(run, used):
        return grad(run(x * 1, zero)[used].sum(), (x, zero), allow_unused=True)

    zero = torch.zeros_like(z).requires_grad_()
    for used in (0, 1):
        with on_xla():
            actual = outcome(run, used)
        assert_close(actual, outcome(fn, used))


def test_an_unused_result_beside_a_subclass():
    def fn(x, pair):
        return x * 3, x.log(), pair.detach() * 2

    x = torch.zeros(2, requires_grad=True)
    for is_tracked in (False, True):
        pair = TwoTensor(torch.ones(2), torch.ones(2)).requires_grad_(is_tracked)
        with counted() as grown:
            assert grad(compiled(fn)(x, pair)[0].sum(), x)[0].tolist() == [3, 3]
        assert grown.torch_calls == is_tracked


def test_an_unused_part_of_a_split_at_changing_sizes():
    def fn(x):
        a, b = (x * 2).chunk(2, 1)
        return a.exp(), b.sqrt()

    run = compile_strict(fn, dynamic=True)
    for size in (3, 5):
        x = torch.zeros(size, 4, requires_grad=True)
        with on_xla():
            assert_close(*(grad(f(x)[0].sum(), x) for f in (run, fn)))


@pytest.mark.parametrize("more", [lambda x: (), lambda x: (x[1:],)])
def test_second_derivatives_see_the_same_random_numbers(more):
    def fn(x):
        F.dropout(x), torch.rand(3)
        y = checkpoint(F.dropout, F.dropout(x.exp(), 0.3), 0.2, use_reentrant=False)
        return y * F.dropout1d(torch.ones_like(x), 0.2) * F.rrelu(
            -x.new_ones(8), training=True
        ), *more(x)

    run = compiled(fn, dynamic=True)
    for size in (9, 11):
        x = torch.randn(size, 8, requires_grad=True)
        y, state = run(x)[0], torch.get_rng_state()
        (first,) = grad(y.sum(), x, create_graph=True)
        assert_close((first, *grad(first.sum(), x)), (y, y))
        assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("vectorize", [False, True])
def test_hessian_and_jacobian(vectorize):
    def fn(x):
        return (x**3).cumsum(0).sin().sum()

    x = torch.randn(3)
    for derivative in (functional.hessian, functional.jacobian):
        with counted() as grown:
            assert_close(*(derivative(f, x, vectorize=vectorize) for f in (compiled(fn), fn)))
        assert grown.xla_calls


def test_what_a_second_derivative_refuses():
    x, scale = torch.randn(3, requires_grad=True), torch.ones(3)
    with on_xla():
        (slope,) = grad(compile_strict(torch.exp)(x).sum(), x, create_graph=True)
    with pytest.raises(torch2xla.Error, match=r"(?s)differentiated again.*strict=True"):
        slope.sum().backward()
    y = compiled(lambda x: (x + scale).exp())(x)
    scale.add_(1)
    with pytest.raises(torch2xla.Error, match="changed in place"):
        grad(y.sum(), x, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("compile_", [torch2xla.wrap, compiled])
def test_a_float32_part_under_autocast_is_differentiated_in_float32(compile_):
    def fn(x):
        with torch.autocast("cpu", enabled=False):
            return (layer(x) * 1e5).sum()

    def outcome(run):
        with torch.autocast("cpu", torch.float16):
            loss = run(x)
        return grad(loss, layer.weight)[0] / 1e5

    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    with on_xla():
        assert_close(outcome(compile_(fn)), outcome(fn))


def test_a_transform_around_a_wrapper_leaves_it_on():
    def per_sample(f):
        return torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))(x)

    model, x = mlp(), torch.randn(3, 4)
    fast = torch2xla.wrap(model, strict=True)
    with pytest.warns(FallbackWarning, match="torch.func"), counted() as grown:
        assert_close(per_sample(fast), per_sample(model))
    assert grown.torch_calls == 1
    with on_xla():
        assert_close(fast(x), model(x))


def test_a_tangent_on_a_weight_leaves_a_wrapper_on():
    def tangent(run):
        with forward_ad.dual_level():
            weight = forward_ad.make_dual(model.weight.detach(), torch.ones(2, 4))
            y = torch.func.functional_call(run, {"weight": weight}, x)
            return forward_ad.unpack_dual(y).tangent

    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    fast = torch2xla.wrap(model)
    with pytest.warns(FallbackWarning, match="tangent"), counted() as grown:
        assert_close(tangent(fast), tangent(model))
    assert grown.torch_calls == 1
    with on_xla():
        assert_close(fast(x), model(x))


@pytest.mark.parametrize("prepare", [lambda y: y, torch.Tensor.t_, lambda y: y[None] @ y[None]])
def test_second_derivative_of_several_views_of_one_written_value(prepare):
    def views(x):
        y = prepare(x @ x.exp())
        y[..., 0, :] = 1.5
        return y.unsqueeze(0), y[..., 1:]

    def second(run, x):
        x = x.clone().requires_grad_()
        (slope,) = grad(sum(y.sin().sum() for y in run(x)), x, create_graph=True)
        return grad(slope.square().sum(), x)

    x = torch.rand(3, 3) / 2
    with counted() as grown:
        assert_close(second(compiled(views), x), second(views, x), rtol=1e-4, atol=1e-4)
    assert grown.xla_calls
