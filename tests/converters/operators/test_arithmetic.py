"""Each op's result is rounded before the next op reads it, whatever XLA would rather do."""

import re

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch2xla
from tests.converters.operators.checks import assert_all_match
from tests.helpers import assert_matches_eager, on_xla


def unit_range(y):
    return (y - y.amin(1, True)) / (y.amax(1, True) - y.amin(1, True))


def narrow(x):
    return x.half(), x.bfloat16()


# Each takes ordinary values, ones, and a mask whose first row is all true.
CASES = {
    "epsilon": lambda x, one, m: torch.log(1 - one + 1e-8),
    "epsilon past a view": lambda x, one, m: torch.log((1 - one).view(-1, 1).t()[0] + 1e-8),
    "epsilon in a list": lambda x, one, m: torch._foreach_add(torch._foreach_sub([one], 1), 1e-9),
    "narrow epsilon": lambda x, one, m: [torch.log(1 - p + 1e-4).float() for p in narrow(one)],
    "narrow, read twice": lambda x, one, m: [y.float().max() - y.max() for y in narrow(x * 3)],
    "squashed": lambda x, one, m: torch.log(1 - torch.tanh(one * 12) ** 2 + 1e-6),
    "rounding by a sum": lambda x, one, m: (x + 3 * 2.0**22) - 3 * 2.0**22,
    "huge factors": lambda x, one, m: one * 1e-35 * 1e30 * 1e30,
    "tiny factors": lambda x, one, m: one * 1e35 * 1e-30 * 1e-30,
    "two quotients": lambda x, one, m: (one - 1) / (one * 1e-30) / (one * 1e-30),
    "halves": lambda x, one, m: (one * 3e38) * 0.5 + (one.flip(0) * 3e38) * 0.5,
    "overflow": lambda x, one, m: (one * 200).exp().log(),
    "root of a square": lambda x, one, m: ((one * 1e30) * (one * 1e30)).sqrt(),
    "quotient of powers": lambda x, one, m: (one * 100).exp() / (one * 99).exp(),
    "read twice": lambda x, one, m: unit_range(x * 0.229).sqrt(),
    "computed twice": lambda x, one, m: ((x * 0.3).amax(1, True) - x * 0.3).sqrt(),
    "equal products": lambda x, one, m: (x * x - (x * one[0]) * x).sqrt(),
    "cold softmax": lambda x, one, m: (x * 1e10).softmax(1),
    "scaled mask": lambda x, one, m: ((x + m * torch.finfo().min) * 32**-0.5).softmax(1),
    "infinity by false": lambda x, one, m: ((x / 0) * m, (x / 0) * m.float()),
    "large spread": lambda x, one, m: ((x * 5e18).var(1), *torch.std_mean(x * 1e37, 1)),
    "small spread": lambda x, one, m: (x * 1e-30).std(),
}


class Cases(torch.nn.Module):
    def forward(self, *args):
        return {name: case(*args) for name, case in CASES.items()}


def operands():
    mask = torch.zeros(8, 64, dtype=torch.bool)
    mask[0] = True
    return torch.randn(8, 64), torch.ones(3), mask


RELATIVE = {"rtol": 1e-4, "atol": 0}


def test_no_term_vanishes_and_the_same_results_are_finite():
    assert_all_match(CASES, *operands(), **RELATIVE)


def test_the_same_under_the_users_own_jit():
    args = operands()
    fn, *state = torch2xla.to_jax(Cases(), args)
    arrays, expected = [x.numpy() for x in args], Cases()(*args)
    for got in (jax.jit(fn)(*state, *arrays)[0], torch2xla.export(Cases(), args).call(*arrays)):
        got = jax.tree.map(lambda array: torch.from_numpy(np.array(array)), got)
        torch.testing.assert_close(got, expected, equal_nan=True, **RELATIVE)


class Scaled(torch.nn.Module):
    def forward(self, x):
        return (x * 1e30 * 1e30 * 1e-35 + torch.log(1 - torch.cos(x) + 1e-8)).sum()


def test_gradients_keep_their_steps():
    x = torch.zeros(2, 3, requires_grad=True)
    assert_matches_eager(Scaled(), x, grad=True, **RELATIVE)
    fn, *state = torch2xla.to_jax(Scaled(), (x[0].detach(),))
    gradient = jax.jit(jax.vmap(jax.grad(lambda row: fn(*state, row)[0])))(x.detach().numpy())
    np.testing.assert_allclose(gradient, torch.autograd.grad(Scaled()(x), x)[0], rtol=1e-5)


def test_a_running_total_comes_back_from_beyond_float32():
    def totals(x, y):
        return x.cumsum(0), y.cumprod(0)

    x, y = torch.tensor([3e38, 3e38, -3e38]), torch.tensor([1e-30, 1e-5, 1e30, 1e30, 1e30, 1e-30])
    assert_matches_eager(totals, x, y, **RELATIVE)


class Step(torch.nn.Module):
    def forward(self, x):
        return 1 - F.relu(1 - ((x + 1e-8).log() * 0).cos().view(-1)).view(x.shape) * 2 - 1


def test_steps_stay_apart_between_repeated_blocks_and_in_loops():
    blocks = torch.nn.Sequential(*(Step() for _ in range(4)))

    def looped(x):
        def body(i, x):
            return i + 1, (x * 0.229 - (x * 0.229).max()).clamp(min=0) + x

        return torch.while_loop(lambda i, x: i < 3, body, (torch.tensor(0), x))[1]

    assert_matches_eager(blocks, torch.zeros(2, 3), rtol=0, atol=0)
    assert_matches_eager(looped, torch.randn(8), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_the_work_of_a_stencil_grows_in_step_with_its_length(dtype, compiled_programs):
    for steps in (10, 40):

        def diffuse(u, steps=steps):
            for _ in range(steps):
                u = u + (u.roll(1) + u.roll(-1) - 2 * u).clamp(-1, 1)
            return u

        torch.compiler.reset()
        u = torch.randint(9, (4096,)).to(dtype)
        with on_xla():
            assert torch.equal(torch2xla.wrap(diffuse, cache_dir=False)(u), diffuse(u))
    short, long = (len(re.findall(r" subtract\(", p.as_text())) for p in compiled_programs)
    assert long < 6 * short
