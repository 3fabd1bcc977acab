"""Python numbers, unused ops and overlapping inputs, which torch alone would trace wrongly."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import compile_strict, counted, on_xla
from torch2xla import FallbackWarning

EXACTLY = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize(
    "x", [torch.ones(2).double(), torch.tensor(1.0), torch.ones(2).int(), torch.tensor(3).int()]
)
def test_a_number_from_random_promotes_as_a_number(x):
    def fn(x):
        return x * random.random(), x + random.randint(1, 9), torch.full((2,), random.random())

    run = torch2xla.wrap(fn)
    run(x)
    random.seed(1)
    expected = fn(x)
    random.seed(1)
    with on_xla():
        assert_close(run(x), expected, **EXACTLY)


def test_a_changing_float_is_compared_in_the_tensors_dtype():
    def fn(x, n, limit):
        return (
            x == limit,
            x == x.new_full((), 0.2, dtype=torch.float64),
            x > limit,
            n == limit,
            torch.add(n * 0, limit, alpha=2),
        )

    run = compile_strict(fn)
    for limit in (0.1, 0.2, 0.3, 2.0**24):
        args = torch.tensor(limit), torch.tensor([2**24 + 1]), limit
        with on_xla():
            assert_close(run(*args), fn(*args))


def test_a_training_step_takes_changing_and_random_floats():
    def loss(model, x, limit):
        return model.bias.sum() * (x == limit) * random.uniform(2, 2)

    model = nn.Linear(1, 1)
    step = torch2xla.train_step(model, torch.optim.SGD(model.parameters(), 1), loss)
    for limit in (0.1, 0.2, 0.3):
        before = model.bias.item()
        with on_xla():
            step(torch.tensor(limit), limit)
        assert model.bias.item() == pytest.approx(before - 2, abs=1e-5)


def test_a_changing_int_keeps_all_its_bits():
    def fn(x, box):
        made = torch.Tensor(box), torch.as_tensor(box), x.new_tensor(box[0])
        return x * ((box[0] - 2**33) / 2), *(x * y for y in made)

    def halves(x, n):
        return x * ((n - 2**33) / 2)

    x = torch.ones(2).double()
    for function, given in ((fn, lambda n: [n, -7]), (halves, int)):
        run = torch2xla.wrap(function)
        for n in (3, 2**33 + 1):
            with on_xla():
                assert_close(run(x, given(n)), function(x, given(n)), **EXACTLY)


def test_a_size_that_is_rounded_to_tens():
    run = torch2xla.wrap(fn := lambda x: x.sum(0) / round(len(x), -1))
    with on_xla():
        run(torch.ones(12, 2))
    with pytest.warns(FallbackWarning, match="round"):
        for x in (torch.ones(17, 2), torch.ones(26, 2)):
            assert_close(run(x), fn(x))


@pytest.mark.parametrize(
    ("fn", "dtype", "good", "bad"),
    [
        (lambda x, n: x.masked_fill(x > 0, n), torch.uint8, [3, 255], [256]),
        (lambda x, n: torch.full_like(x, n), torch.float16, [-torch.inf], [-1e9]),
        (lambda x, n: F.pad(x, (1, 1), value=n), torch.uint8, [], [-1]),
        (lambda x, n: x**n, torch.int64, [2], [-1]),
        (lambda x, n: x[0] + torch.arange(n, dtype=x.dtype), torch.int32, [3, 4], []),
        (lambda x, n: x + n, torch.uint8, [300, -1], []),
    ],
)
def test_a_number_that_does_not_fit_raises_where_eager_does(fn, dtype, good, bad):
    run, x = compile_strict(fn), torch.ones(2, dtype=dtype)
    for n in good:
        with on_xla():
            assert_close(run(x, n), fn(x, n))
    for n in bad:
        with pytest.raises(RuntimeError, match=r"without overflow|negative integer powers"):
            run(x, n)


@pytest.mark.parametrize(
    ("unused", "error"),
    [
        (lambda x, i: x[i] * 2, IndexError),
        (lambda x, i: F.one_hot(i, 3), RuntimeError),
        (lambda x, i: torch._assert_async(i < 3), RuntimeError),
    ],
)
def test_an_unused_op_still_raises(unused, error):
    run = compile_strict(lambda x, i: (unused(x, i), x + 1)[1])
    with on_xla():
        assert run(torch.ones(3), torch.tensor([1])).tolist() == [2, 2, 2]
    with pytest.raises(error):
        run(torch.ones(3), torch.tensor([3]))


def test_written_inputs_that_overlap_in_other_ways():
    def fn(whole, part):
        whole.mul_(3)
        return part[1], part * 1

    run, in_torch = torch2xla.wrap(fn), []
    for pick in (lambda x: x[2:], lambda x: x[1:4], lambda x: x[2:].clone(), lambda x: x[2:]):
        ours, theirs = (torch.arange(20.0).view(5, 4).clone() for _ in range(2))
        with counted() as grown, warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            assert_close((run(ours, pick(ours)), ours), (fn(theirs, pick(theirs)), theirs))
        in_torch.append(grown.torch_calls)
    assert in_torch == [0, 1, 1, 0]


def test_a_parameter_that_is_unfrozen_later_gets_its_gradient():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    run = compile_strict(model)
    for _ in range(2):
        run(torch.ones(2))
    model.requires_grad_(True)
    with on_xla():
        actual = torch.autograd.grad(run(torch.ones(2)).sum(), model[0].weight)
    assert_close(actual, torch.autograd.grad(model(torch.ones(2)).sum(), model[0].weight))
