"""Random ops draw from eager's distributions, and follow torch's seed."""

import pytest
import torch
from scipy.stats import ks_2samp

from tests.helpers import compile_strict, on_xla

COUNT = 8000
WEIGHTS = torch.tensor([0.0, 3.0, 0.0, 1.0, 6.0, 0.0])

# Each takes a vector of ones.
SIMPLE = {
    "rand": lambda x: torch.rand(COUNT, generator=None),
    "rand bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn_like(x),
    "randn complex": lambda x: torch.randn(COUNT, dtype=torch.cfloat).imag,
    "randint": lambda x: torch.randint(-3, 4, (COUNT,)),
    "randint wide": lambda x: torch.randint_like(x, 2**50, dtype=torch.int64),
    "random_": lambda x: torch.ops.aten.random(x.to(torch.uint8)),
    "randperm": lambda x: torch.randperm(COUNT).diff(),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(x * 3, x / 2),
    "normal_": lambda x: x.clone().normal_(-1, 4),
    "log_normal_": lambda x: x.clone().log_normal_(0.5, 0.7),
    "exponential_": lambda x: x.clone().exponential_(3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x / 5),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.7),
    "multinomial": lambda x: torch.multinomial(WEIGHTS, COUNT, replacement=True),
    "multinomial once": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 1)[:, 0],
    "multinomial second": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 2)[:, 1],
    "rrelu": lambda x: torch.rrelu(-x, training=True),
}
BY_REJECTION = {
    "poisson": lambda x: torch.poisson(x * torch.tensor([2.5, 40, 1e6])[:, None]),
    "binomial": lambda x: torch.binomial(x * 12, x * 0.3),
    "gamma": lambda x: torch._standard_gamma(x * 0.6),
    "dirichlet": lambda x: torch._sample_dirichlet(x[:, None] * (WEIGHTS + 0.5))[:, 1],
}


@pytest.mark.parametrize("samplers", [SIMPLE, pytest.param(BY_REJECTION, marks=pytest.mark.slow)])
def test_draws_match_eager_in_distribution_and_follow_the_seed(samplers):
    def draw(x):
        return {name: sampler(x) for name, sampler in samplers.items()}

    x, compiled = torch.ones(COUNT), compile_strict(draw)
    with on_xla():
        torch.manual_seed(5)
        first, second = compiled(x), compiled(x)
        torch.manual_seed(5)
        torch.testing.assert_close(compiled(x), first, rtol=0, atol=0)
    for name, expected in draw(x).items():
        ours = first[name]
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape), name
        assert not torch.equal(ours, second[name]), name
        assert ks_2samp(ours.double(), expected.double(), axis=-1).pvalue.min() > 1e-4, name
        if name.startswith("multinomial"):
            assert (WEIGHTS[ours] > 0).all()


def test_bad_probabilities_raise():
    compiled = compile_strict(lambda p: torch.multinomial(p, 1))
    for bad in ([0.5, torch.nan], [1.0, -1.0], [0.0, 0.0]):
        with pytest.raises(RuntimeError, match="probabilit"):
            compiled(torch.tensor(bad))
