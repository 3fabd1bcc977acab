"""Losses that take gradients themselves."""

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.func import functional_call
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.helpers import counted
from tests.training.loops import Twins, sgd, tiny_llama
from torch2xla.errors import FallbackWarning

slow = pytest.mark.slow


def net(*between):
    return nn.Sequential(nn.Linear(4, 8), *between, nn.Tanh(), nn.Linear(8, 1))


def slope(y, x):
    return grad(y, x, torch.ones_like(y), create_graph=True)[0]


def penalty(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y.mean() + (slope(y, x).flatten(1).norm(dim=1) - 1).square().mean()


def heat_equation(model, x):
    x.requires_grad_(True)
    u = model(x)
    first = slope(u, x)
    residual = first[:, 0] - slope(first[:, 1], x)[:, 1]
    return residual.square().mean() * x.requires_grad, {"u": u}


def own_grid(model, x):
    grid = torch.linspace(0, 1, 4, requires_grad=True)
    return slope(model(x * grid), grid).square().sum()


def meta_learning(model, x):
    weights = dict(model.named_parameters())
    steps = grad(model(x).square().mean(), list(weights.values()), create_graph=True)
    adapted = {name: w - 0.3 * step for (name, w), step in zip(weights.items(), steps, strict=True)}
    return functional_call(model, adapted, x.flip(1)).square().mean()


def adversarial(model, x):
    x = x.detach().requires_grad_()
    [direction] = grad(model(x).square().sum(), x)
    return model(x + 0.1 * direction).square().mean()


def with_torch_func(model, x):
    return torch.func.grad(lambda x: model(x).sum())(x).square().mean()


def checkpointed(model, x):
    return penalty(lambda x: checkpoint(model, x, use_reentrant=False), x)


def points(*sizes):
    return [(torch.randn(size, 4),) for size in sizes]


@pytest.mark.parametrize(
    "loss_fn",
    [
        *(penalty, heat_equation, meta_learning),
        *(
            pytest.param(f, marks=slow)
            for f in (own_grid, adversarial, with_torch_func, checkpointed)
        ),
    ],
)
def test_the_step_is_one_program(loss_fn):
    grown = Twins(net(), sgd, loss_fn).run(points(5, 5, 5))
    assert (grown.xla_compiles, grown.xla_calls) == (1, 3)


class Attention(nn.Module):
    def forward(self, x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(*[x.view(-1, 1, 2, 4)] * 3).flatten(1)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def image_layers():
    layers = [nn.Conv2d(2, 2, 3, padding=1), nn.LeakyReLU(0.2, True), nn.GroupNorm(1, 2)]
    return [nn.Unflatten(1, (2, 2, 2)), *layers, nn.Upsample(4), nn.MaxPool2d(2), nn.Flatten()]


@slow
@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.BatchNorm1d(8), nn.SiLU(), nn.LayerNorm(8), nn.GELU(), nn.Softplus()],
        lambda: [nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(3)],
        lambda: [Attention()],
        lambda: [Recurrent(8, 8)],
        image_layers,
    ],
    ids=["norms", "repeats", "attention", "lstm", "image"],
)
def test_a_penalty_through_layers_at_changing_sizes(layers):
    twins = Twins(net(*layers()), sgd, penalty, max_grad_norm=1.0)
    twins.tolerances = {"rtol": 1e-3, "atol": 1e-4}
    assert twins.run(points(5, 6, 7)).xla_calls == 3


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


def through_a_function(model, x):
    return penalty(lambda x: Cube.apply(model(x)), x)


def sets_the_flag(model, x):
    x = x.clone()
    x.requires_grad = True
    return slope(model(x), x).square().mean()


def calls_backward(model, x):
    x = x.clone().requires_grad_()
    model(x).sum().backward()
    return model(x + x.grad).square().mean()


def hessian(model, x):
    second = torch.autograd.functional.hessian(lambda x: model(x).sum(), x[0], create_graph=True)
    return second.square().sum()


@pytest.mark.parametrize(
    "loss_fn",
    [
        through_a_function,
        *(pytest.param(f, marks=slow) for f in (sets_the_flag, calls_backward, hessian)),
    ],
)
def test_what_cannot_be_one_program_still_gives_eagers_update(loss_fn):
    twins = Twins(net(), sgd, loss_fn, {"strict": False})
    with pytest.warns(FallbackWarning), counted() as grown:
        for batch in points(5, 5):
            twins.close(twins.step(*batch), twins.eager(*batch))
    twins.assert_same_state()
    assert grown.xla_calls > 0


@slow
def test_a_penalty_on_a_language_models_embeddings():
    def loss_fn(model, ids):
        embedded = model.get_input_embeddings()(ids)
        loss = model(inputs_embeds=embedded, labels=ids).loss
        return loss + slope(loss, embedded).square().sum()

    model = tiny_llama(attn_implementation="eager", num_hidden_layers=2)
    assert Twins(model, sgd, loss_fn).run([(torch.randint(64, (2, 6)),)] * 2).xla_calls == 2
