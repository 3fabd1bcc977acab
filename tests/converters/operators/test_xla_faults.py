"""Places where XLA, left to itself, gives a wrong answer or a slow program."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch2xla
from tests.converters.operators.checks import EXACT, assert_all_match
from tests.helpers import assert_matches_eager, compile_strict, on_xla, relative_error


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_large_reductions_keep_nan(dtype):
    functions = {
        "extremes": lambda x: (x.amax(1), x.amin(0), x.max(), *x.aminmax(dim=1), *x.max(1)),
        "norms": lambda x: [torch.linalg.vector_norm(x, p, 1) for p in (torch.inf, -torch.inf)],
        "logsumexp": lambda x: x.logsumexp(1).isnan(),
        "fused relu": lambda x: x.relu().sum(1).isnan(),
        "fused clamp": lambda x: (x.clamp(-1, 1).mean(1).isnan(), F.relu6(x).sum(1).isnan()),
        "fused maximum": lambda x: [f(x, x[0]).sum(1).isnan() for f in (torch.max, torch.min)],
    }
    x = torch.randn(4, 6000).to(dtype)
    x[1, 4321], x[2, 7], x[2, 9] = torch.nan, torch.inf, -torch.inf
    assert_all_match(functions, x)


@pytest.mark.parametrize("length", [128, 1003])
def test_a_long_softmax_or_maximum_reads_every_entry(length):
    x = torch.randn(600, length)
    x[:16].diagonal().fill_(200), x[16:32, -16:].diagonal().fill_(200)
    x[40, -1], x[41, 70], x[42, 1:] = torch.nan, torch.nan, -torch.inf
    assert_matches_eager(lambda x: (x.softmax(1), x.log_softmax(1)), x)
    assert_matches_eager(lambda x: (x.amax(1), (-x).amin(1, True), *x.aminmax(dim=1)), x, **EXACT)
    assert_matches_eager(lambda x: x.softmax(1), x[50:].requires_grad_(), grad=True)


def test_atan_over_many_vectors():
    assert_matches_eager(torch.atan, torch.randn(20, 20))


class FusedReductions(torch.nn.Module):
    def forward(self, w, v, deep, holed):
        with_nan = holed.amax(1), holed.min(), torch.maximum(holed, holed[0]).sum(1)
        return (w * v).sum(1), (deep[0] * deep[1]).sum(3), *with_nan


def fused_operands():
    holed = torch.randn(3, 8192)
    holed[1, 5000] = torch.nan
    deep = torch.randn(2, 1, 4, 3, 2, 6, 8, 8)
    return torch.rand(1, 9, 64, 384), torch.randn(2, 9, 1, 384), deep, holed


CLOSE = {"atol": 1e-3, "rtol": 1e-4}


def test_sums_over_broadcast_operands_and_at_rank_seven():
    w, v, *others = fused_operands()
    args = w.requires_grad_(), v.requires_grad_(), *others
    assert_matches_eager(FusedReductions(), *args, grad=True, **CLOSE)


def test_the_same_under_the_users_own_jit():
    def as_tensors(arrays):
        return [torch.from_numpy(np.array(array)) for array in arrays]

    model, args = FusedReductions(), fused_operands()
    fn, *state = torch2xla.to_jax(model, args)
    arrays, expected = [x.numpy() for x in args], list(model(*args))
    for results in (jax.jit(fn)(*state, *arrays)[0], torch2xla.export(model, args).call(*arrays)):
        torch.testing.assert_close(as_tensors(results), expected, equal_nan=True, **CLOSE)

    def loss(w, v, tangent):
        return (fn(*state, w, v, *arrays[2:])[0][0] * tangent).sum()

    tangent, leaves = torch.randn(2, 64, 384), [x.requires_grad_() for x in args[:2]]
    grads = jax.jit(jax.grad(loss, (0, 1)))(*arrays[:2], tangent.numpy())
    expected = torch.autograd.grad(model(*args)[0], leaves, tangent)
    torch.testing.assert_close(as_tensors(grads), list(expected), **CLOSE)


def written(x, where, source):
    y = x + 1
    y[where] = source(y).clone()
    return y.reshape(1, *y.shape) if y.ndim == 2 else y.flatten()


def test_a_write_reads_only_the_old_values():
    functions = {
        "shift": lambda x, i: written(x, slice(1, None), lambda y: y[:-1]),
        "short shift": lambda x, i: written(x, slice(1, 3), lambda y: y[:2]),
        "columns": lambda x, i: written(x, (slice(None), slice(2, 4)), lambda y: y[:, 1:3]),
        "reversed row": lambda x, i: written(x, 2, lambda y: y[2].flip(0)),
        "indexed row": lambda x, i: written(x, i, lambda y: y[2:3].flip(1)),
        "after a view": lambda x, i: written(x.view(4, 4, 9), slice(1, 2), lambda y: y[1].flip(0)),
    }
    assert_all_match(functions, torch.arange(144).view(16, 9), torch.tensor([2]), **EXACT)


def test_division_is_not_a_multiplication_by_the_reciprocal():
    functions = {
        "number": lambda x, d: (x / 41).floor(),
        "broadcast": lambda x, d: (x / d).long(),
        "rounded": lambda x, d: (x.div(41, rounding_mode="trunc"), x // d),
        "huge divisor": lambda x, d: (x * 1e33) / (d * 5e36),
    }
    assert_all_match(functions, torch.arange(2000.0) * 41, torch.tensor([41.0]), **EXACT)


def test_whole_powers_have_whole_logarithms():
    functions = {"log2": lambda n: (2**n).log2(), "exp2": lambda n: n.exp2()}
    assert_all_match(functions, torch.arange(-100.0, 100.0), **EXACT)
    assert_all_match({"log10": torch.log10}, 10.0 ** torch.arange(11.0), **EXACT)


def test_a_cache_write_copies_nothing(compiled_programs):
    def step(cache, at, new, query):
        return query @ cache.index_copy_(2, at, new)

    args = torch.zeros(1, 4, 96, 8), torch.tensor([3]), torch.ones(1, 4, 1, 8), torch.ones(4, 1, 96)
    assert_matches_eager(step, *args)
    program = compiled_programs[0].as_text()
    copies = [line for line in program.splitlines() if " copy(" in line and "4,96,8]" in line]
    assert " scatter(" in program and not copies


@pytest.mark.parametrize("sizes", [(2, 2, 2), (40, 3, 40), (3, 40, 2)])
def test_a_thin_batched_product_that_is_transposed_twice(sizes):
    def fn(a, b):
        y = (a + 1) @ (b + 1)
        return y.mT.contiguous(), y.mT.contiguous()

    a, b = (torch.rand(2, *shape, requires_grad=True) for shape in (sizes[:2], sizes[1:]))
    assert_matches_eager(fn, a, b, grad=True, atol=1e-4, rtol=1e-5)


def test_a_long_sum_over_several_axes_keeps_its_digits():
    def sums(x):
        return x.sum((0, 2, 3)), x.mean((0, 2, 3)), F.mse_loss(x, x.flip(0))

    assert_matches_eager(sums, torch.rand(32, 16, 32, 32), rtol=5e-7, atol=0)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_with_eagers_rounding_at_every_size(mode):
    def resized(x):
        return F.interpolate(x, (9, 7), mode=mode), F.upsample_bilinear(x, scale_factor=1.7)

    compiled = compile_strict(resized)
    for shape in [(2, 3, 4, 4), (2, 3, 6, 5), (4, 3, 7, 11)]:
        x = torch.randint(256, shape, dtype=torch.uint8)
        with on_xla():
            torch.testing.assert_close(compiled(x), resized(x))


@pytest.mark.parametrize("is_batch", [True, False])
def test_the_gradients_of_padded_bfloat16_products(is_batch):
    def product(a, b):
        return torch.bmm(a, b.mT[:1].expand(3, -1, -1)) if is_batch else a @ b[0].T

    a, b = (torch.randn(3, n, 48).bfloat16().requires_grad_() for n in (35, 32))
    expected = torch.autograd.grad(product(a, b).float().square().sum(), (a, b))
    torch._dynamo.maybe_mark_dynamic(a, 1)
    with on_xla():
        y = compile_strict(product, kernels=False)(a, b)
        actual = torch.autograd.grad(y.float().square().sum(), (a, b))
    assert all(relative_error(*pair) < 0.02 for pair in zip(actual, expected, strict=True))
