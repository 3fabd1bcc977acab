"""Checks on data, numbers that change between calls, and sizes that depend on data."""

import pytest
import torch
import torch.nn.functional as F

import torch2xla
from tests.helpers import compile_strict, counted, on_xla
from torch2xla.errors import FallbackWarning

# name -> (function of a 4 x 3 tensor and an index, the indices that it refuses)
REFUSALS = {
    "embedding": (lambda x, i: F.embedding(i, x), [4, -1, 2**32]),
    "index": (lambda x, i: x[i], [4, -5]),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), [4, -5]),
    "index_select": (lambda x, i: x.index_select(0, i), [4, -1]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:1]), [4, -1]),
    "index_fill": (lambda x, i: x.index_fill(0, i, 1.0), [4, -5]),
    "gather": (lambda x, i: x.gather(1, i[None]), [3, -1]),
    "scatter": (lambda x, i: x.scatter(1, i[None], 1.0), [3, -1]),
    "take": (lambda x, i: x.take(i), [12, -13]),
    "floor_divide": (lambda x, i: x.long() // i, [0]),
    "remainder": (lambda x, i: x.long() % i, [0]),
    "assert": (lambda x, i: (torch._assert_async(i[0] > 0, "too low"), x + 1)[1], [0]),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_bad_data_raises_as_in_eager(name):
    fn, refused = REFUSALS[name]
    x, compiled = torch.randn(4, 3), compile_strict(fn)
    for bad in refused:
        with pytest.raises((IndexError, RuntimeError)) as eager:
            fn(x, torch.tensor([bad]))
        with pytest.raises(eager.type):
            compiled(x, torch.tensor([bad]))
    with on_xla():
        torch.testing.assert_close(compiled(x, torch.tensor([2])), fn(x, torch.tensor([2])))


def test_changing_ints_need_no_new_program():
    def fn(x, n):
        y = x.clone()
        y[n] = x[n + 1]
        y[n : n + 2, 0] = -1.0
        return (
            y,
            x[n : n + 2] * n,
            x[-n] + torch.arange(n, n + 3),
            torch.full((2,), n),
            x.masked_fill(x > 0, n),
            x.roll(n, 0).tril(n - 5),
        )

    x, compiled = torch.randn(12, 3), compile_strict(fn)
    compiled(x, 2), compiled(x, 3)
    with on_xla() as grown:
        for n in (4, 7, 9):
            torch.testing.assert_close(compiled(x, n), fn(x, n))
    assert grown.xla_compiles == 0


DATA_DEPENDENT = {
    "mask": lambda x: x[x > 0].exp(),
    "nonzero": lambda x: (x > 0).nonzero() * 2,
    "unique": lambda x: x.round().unique() + 1,
    "item": lambda x: x * (x > 0).sum().item(),
    "repeat_interleave": lambda x: x.repeat_interleave((x > 0).long() + 1).sin(),
}


@pytest.mark.filterwarnings("ignore", category=FallbackWarning)
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_work_around_a_data_dependent_op_stays_on_xla(name, fullgraph):
    fn = DATA_DEPENDENT[name]
    compiled = compile_strict(fn, fullgraph=fullgraph, strict=False, new_shapes="compile")
    for values in ([2.0, -1.0, 2.2, 5.0], [-1.0, -2.0, -3.0, -1.0]):
        x = torch.tensor(values)
        with counted() as grown:
            torch.testing.assert_close(compiled(x), fn(x))
        assert grown.xla_calls >= 1 and grown.torch_calls == 0
        assert not {"aten.gt.Scalar", "aten.exp.default", "aten.mul.Tensor"} & {*grown.fallback_ops}


def test_strict_names_a_data_dependent_op():
    with pytest.raises(torch2xla.Error, match=r"nonzero.*depends on its data"):
        compile_strict(DATA_DEPENDENT["nonzero"])(torch.randn(3))
