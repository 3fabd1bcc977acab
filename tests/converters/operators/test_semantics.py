"""Places where torch's rules differ from JAX's."""

import pytest
import torch
import torch.nn.functional as F

from tests.converters.operators.checks import EXACT, assert_all_match
from tests.helpers import assert_matches_eager, compile_strict, on_xla

NAN, INF = float("nan"), float("inf")


def test_scalars_widen_a_result_only_across_kinds():
    functions = {
        "int by 0-d long": lambda i, h, long, double: i * long,
        "half by 0-d double": lambda i, h, long, double: h * double,
        "int by 0-d double": lambda i, h, long, double: i - double,
        "int by float": lambda i, h, long, double: i * 1.5,
        "bool plus int": lambda i, h, long, double: (i > 0) + 2,
        "compared with a fraction": lambda i, h, long, double: i >= 2.5,
        "where": lambda i, h, long, double: torch.where(i > 0, h, double),
        "cat": lambda i, h, long, double: torch.cat([i, h]),
        "float functions": lambda i, h, long, double: (i.exp(), i.rsqrt(), i.sigmoid(), i / long),
    }
    ints, halves = torch.tensor([2, -7, 3], dtype=torch.int16), torch.randn(3).half()
    assert_all_match(functions, ints, halves, torch.tensor(5), torch.tensor(0.3).double())


def test_wide_dtypes_keep_every_bit():
    functions = {
        "arithmetic": lambda n, x: (n - 1) * 5 + (n >> 40),
        "range": lambda n, x: torch.arange(2**60, 2**60 + 6, 2),
        "sum": lambda n, x: n.cumsum(0),
        "power": lambda n, x: (n % 5 - 2) ** (n % 71),
        "double": lambda n, x: (x - 1) * 2**40,
    }
    big = torch.tensor([2**60 + 1, -(2**33) - 1, 2**32])
    assert_all_match(functions, big, 1 + torch.rand(3).double() * 2**-40, **EXACT)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_each_division_keeps_its_sign_rule(dtype):
    functions = {
        "floor": lambda a, b: a // b,
        "trunc": lambda a, b: a.div(b, rounding_mode="trunc"),
        "remainder": lambda a, b: (a % b, a % -3, 7 % b),
        "fmod": lambda a, b: a.fmod(b),
    }
    a, b = torch.arange(-50, 50)[:, None], torch.tensor([-49, -7, -1, 3, 47])
    assert_all_match(functions, a.to(dtype), b.to(dtype), **EXACT)


def test_nan_survives_bounds():
    functions = {
        "clamp": lambda x: (x.clamp(min=0), x.clamp(-2, 2), x.clamp(max=x.flip(0))),
        "activations": lambda x: (x.relu(), F.relu6(x), F.hardswish(x), F.leaky_relu(x)),
        "pairs": lambda x: (x.maximum(x.flip(0)), x.minimum(x.flip(0)), x.fmax(x.flip(0))),
        "reductions": lambda x: (x.max(), x.argmin(), *x.min(0), *x.cummax(0), x.median()),
        "order": lambda x: (*x.sort(), *(-x).topk(2), *(-x).topk(2, largest=False)),
    }
    assert_all_match(functions, torch.tensor([1.5, NAN, -INF, 3.0, -0.5]))


def test_the_two_gelus_differ():
    functions = {"erf": F.gelu, "tanh": lambda x: F.gelu(x, approximate="tanh")}
    x = torch.linspace(-4, 4, 33, dtype=torch.float64, requires_grad=True)
    assert_all_match(functions, x, grad=True)


def test_advanced_indexing():
    functions = {
        "with a range": lambda x, i: x[torch.arange(3), i],
        "apart": lambda x, i: x[i[:, None], :, i],
        "in the middle": lambda x, i: x[:, i],
        "0-d": lambda x, i: x[:, i[1].clone()[None]],
        "whole slices": lambda x, i: x.gather(1, (i % 4)[None, :, None].expand(3, 3, 5)),
        "scatter of slices": lambda x, i: x.scatter(2, (i % 5).expand(2, 4, 3), x[1:, :, 2:]),
    }
    x = torch.randn(3, 4, 5, requires_grad=True)
    assert_all_match(functions, x, torch.tensor([2, -2, 0]), grad=True)


def test_repeated_indices_all_count():
    functions = {
        "index_put": lambda x, i, v: x.index_put((i,), v, accumulate=True),
        "index_add": lambda x, i, v: x.index_add(0, i, v, alpha=2),
        "scatter_add": lambda x, i, v: x.scatter_add(0, i, v),
        "put": lambda x, i, v: x.put(i, v, accumulate=True),
        "mean": lambda x, i, v: x.scatter_reduce(0, i, v, "mean", include_self=False),
    }
    assert_all_match(functions, torch.randn(5), torch.tensor([4, 0, 4, 4, 0, 2]), torch.randn(6))


def test_writes_through_a_mask():
    def fn(x, mask, rows):
        a, b, c = x.clone(), x.clone(), x.t().clone()
        a[x > 0] = -1.0
        b.index_put_((mask,), rows)
        c[:, mask] = rows[0, :, None]
        return a, b, c

    assert_matches_eager(
        fn, torch.randn(4, 3), torch.tensor([1, 0, 0, 1]).bool(), torch.randn(2, 3)
    )


def test_stable_sorts_keep_ties_in_order():
    functions = {
        "up": lambda x: tuple(x.sort(stable=True)),
        "down": lambda x: tuple(x.sort(stable=True, descending=True)),
        "first extreme": lambda x: (x.argmax(), x.argmin(), x.max(0).indices),
    }
    assert_all_match(functions, torch.tensor([0.0, 1.0, -0.0, -1.0] * 10), **EXACT)


def test_cat_skips_a_rank_one_empty_tensor():
    assert_matches_eager(lambda a, b: torch.cat([a, b, a], 2), torch.empty(0), torch.randn(2, 1, 3))


def test_inputs_are_read_by_their_strides():
    base = torch.randn(6, 6)
    inputs = (base.t(), base[1::2, 1:], base[0].expand(2, 6), base.to(torch.cfloat).mul(1j).conj())

    def fn(*xs):
        return [x.cumsum(1) + x[1] for x in xs]

    with on_xla():
        torch.testing.assert_close(compile_strict(fn)(*inputs), fn(*inputs))


def test_as_strided_reads_memory_not_values():
    def fn(x):
        y = x.t() * 2
        return y.as_strided((2, 3), (1, 2), 1) + 1, y[1:].as_strided((3,), (2,)) + 1

    assert_matches_eager(fn, torch.randn(3, 4))


def test_casts_follow_torch():
    functions = {
        "wraps": lambda x: (x.to(torch.uint8), x.to(torch.int8), x.long().to(torch.int16)),
        "truth": lambda x: x.bool(),
        "bits": lambda x: (x.view(torch.int32) + 0, x.view(torch.uint8) + 0),
        "pairs": lambda x: (x.view(torch.int64) + 0, x.view(torch.cfloat) * 1),
    }
    assert_all_match(functions, torch.tensor([-1.5, 0.0, 300.7, 70000.0]), **EXACT)


def test_foreach_ops():
    functions = {
        "unary": lambda a, b: torch._foreach_sqrt(torch._foreach_abs(a)),
        "lists": lambda a, b: torch._foreach_add(a, b, alpha=-2),
        "numbers": lambda a, b: torch._foreach_div(torch._foreach_mul(a, 3), [2.0, 7.0]),
        "tensor": lambda a, b: torch._foreach_mul(a, b[0][0]),
        "update": lambda a, b: torch._foreach_addcdiv(a, a, b, [0.5, 2.0]),
        "lerp": lambda a, b: torch._foreach_lerp(a, b, 0.1),
        "power": lambda a, b: (torch._foreach_pow(a, 2), torch._foreach_pow(0.9, a)),
        "bounds": lambda a, b: torch._foreach_clamp_max(torch._foreach_maximum(a, b), 0.5),
        "reductions": lambda a, b: (torch._foreach_norm(a), torch.ops.aten._foreach_max(a)),
        "in place": lambda a, b: (torch._foreach_copy_(b, a), torch._foreach_zero_(a))[:0],
    }
    lists = [[torch.randn(3), torch.randn(2, 2).double()] for _ in range(2)]
    assert_all_match(functions, *lists)


def test_weight_norm():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(3, 4, 2))
    assert_matches_eager(layer, torch.randn(2, 3, 5), grad=True)


def test_fake_quantization():
    functions = {
        "numbers": lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
        "tensors": lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, s[0], z[0], 0, 15),
        "channels": lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s, z, 1, 0, 15),
    }
    x, zero_points = torch.randn(20, 2, requires_grad=True), torch.tensor([8, 2]).int()
    assert_all_match(functions, x, torch.tensor([0.2, 0.05]), zero_points, grad=True)


def test_numbers_beyond_a_narrow_dtype():
    functions = {
        "compared": lambda x: (x < 300, x == -1, x.int() > 2**40, x.half() < 1e5, x.half() == 0.1),
        "arithmetic": lambda x: (x + 300, x * -1, x // 300, x.half() * 1e-6 * 1e5),
    }
    assert_all_match(functions, torch.tensor([0, 44, 200, 255], dtype=torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradients_that_reuse_a_factorisation(dtype):
    def fn(a):
        forms = a, a.mT, a[::2], a[0]
        return [(m.det(), m.slogdet()[1], torch.linalg.solve(m, a[0])) for m in forms]

    assert_matches_eager(fn, torch.randn(3, 4, 4, dtype=dtype, requires_grad=True), grad=True)
