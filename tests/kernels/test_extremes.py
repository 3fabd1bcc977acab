"""NaN, infinities, empty tensors and huge ones give eager's answers in each kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_matches_eager, compile_strict, on_xla


def spoiled(*shape, dtype=torch.float32):
    """The first three entries of the outermost dimension each have one value that is not finite."""
    x = torch.randn(shape)
    for row, value in enumerate((math.nan, math.inf, -math.inf)):
        x[row].view(-1)[5] = value
    return x.to(dtype)


@pytest.mark.parametrize("rows", [4, 70])
def test_products_and_their_endings(rows, kernel_calls):
    def function(x, w, large):
        ends = (F.relu, F.relu6, F.silu, lambda y: y.to(torch.bfloat16).float() * 0)
        steep = (F.gelu, F.silu, lambda y: F.gelu(y, approximate="tanh"))
        return [f(F.linear(x, w)) for f in ends], [f(F.linear(large, w)) for f in steep]

    large = torch.eye(rows, 32) * torch.logspace(-3, 30, rows)[:, None]
    assert_matches_eager(
        function, spoiled(rows, 32), torch.randn(48, 32), large, atol=1e-4, rtol=1e-4
    )
    assert {call.name for call in kernel_calls} == {"matrix_product"}


def test_4_bit_weights_by_infinities():
    def function(x, packed, factors):
        return torch._weight_int4pack_mm_for_cpu(x, packed, 32, factors)

    packed, factors = torch.randint(256, (64, 32), dtype=torch.uint8), torch.randn(2, 64, 2)
    assert_matches_eager(function, spoiled(4, 64), packed, factors, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("groups", [1, 16])
def test_convolutions(groups, kernel_calls):
    def function(x, w):
        return F.conv2d(x, w, padding=1, groups=groups).relu()

    weight = torch.randn(16, 16 // groups, 3, 3)
    assert_matches_eager(function, spoiled(4, 16, 6, 7), weight, atol=1e-4, rtol=1e-4)
    assert kernel_calls


def test_rows(kernel_calls):
    def function(x):
        safe = torch.ops.aten._safe_softmax(x, 1)
        return F.layer_norm(x, (40,)), x.softmax(1), x.log_softmax(1), safe

    x = spoiled(6, 40)
    x[3], x[4] = -math.inf, x[4] + 1e3
    assert_matches_eager(function, x, atol=1e-3, rtol=1e-4)
    assert {call.name for call in kernel_calls} == {"normalization", "softmax"}


@pytest.mark.parametrize("queries", [1, 40])
def test_attention(queries, kernel_calls):
    q, k, v = (torch.randn(5, 2, n, 16) for n in (queries, 150, 150))
    mask = torch.zeros(5, 1, queries, 150)
    mask[0], mask[1], mask[2, ..., :120] = -math.inf, torch.finfo(q.dtype).min, -math.inf
    k[3, 0, 7, 0], v[4, 1, 9, 3] = math.nan, math.inf
    assert_matches_eager(F.scaled_dot_product_attention, q, k, v, mask, atol=1e-5, rtol=1e-4)
    assert [call.name for call in kernel_calls] == ["attention"]


def test_a_nan_behind_the_mask_reaches_many_queries_as_in_eager():
    q, k, v = (torch.randn(1, 2, 90, 16) for _ in range(3))
    v[0, 0, 80] = math.nan
    mask = (torch.arange(90) < 20).expand(90, 90)
    assert_matches_eager(F.scaled_dot_product_attention, q, k, v, mask, atol=1e-5, rtol=1e-4)


def test_empty_tensors(kernel_calls):
    def function(x, w, images, kernel):
        return F.linear(x, w), x.T @ x, F.layer_norm(x, (32,)), F.conv2d(images, kernel)

    shapes = (0, 32), (16, 32), (0, 8, 5, 5), (8, 8, 3, 3)
    assert_matches_eager(function, *map(torch.randn, shapes))
    assert not kernel_calls


def test_a_bad_index_raises_and_writes_nothing(kernel_calls):
    def function(cache, places, values):
        cache.index_copy_(0, places, values)
        return F.embedding(places, cache) @ values.T.expand(-1, 8)

    cache, values = torch.zeros(100, 64, dtype=torch.bfloat16), torch.ones(1, 64).bfloat16()
    run = compile_strict(function)
    for place in (1, 2, 3):
        run(cache, torch.tensor([place]), values)
    for place in (100, -1):
        with pytest.raises(IndexError):
            run(cache, torch.tensor([place]), values)
    assert cache.sum(1).nonzero().flatten().tolist() == [1, 2, 3]
    assert "slices" in {call.name for call in kernel_calls}


@pytest.mark.slow
def test_more_than_2_to_the_31_entries(kernel_calls):
    def function(rows, x, weight, ids):
        products = F.linear(x, weight), F.linear(rows, weight[:16]), F.linear(weight, rows[:16])
        return *products, F.embedding(ids, weight)

    weight = torch.zeros(2**19 + 64, 4096, dtype=torch.bfloat16)
    weight[-64:], weight[:64] = torch.randn(2, 64, 4096)
    rows, ids = torch.randn(40, 4096).bfloat16() / 64, torch.tensor([3, 2**19 + 5])
    with on_xla():
        by_row, few, many, found = compile_strict(function)(rows, rows[:1], weight, ids)
    close = {"atol": 0.05, "rtol": 0.02}
    torch.testing.assert_close(by_row[:, -64:], F.linear(rows[:1], weight[-64:]), **close)
    torch.testing.assert_close(few, F.linear(rows, weight[:16]), **close)
    torch.testing.assert_close(many[-64:], F.linear(weight[-64:], rows[:16]), **close)
    assert torch.equal(found, weight[ids]) and kernel_calls
