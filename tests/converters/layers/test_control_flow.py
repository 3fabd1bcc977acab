"""Control flow, custom autograd functions, torch.func and activation checkpointing."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.utils.checkpoint import checkpoint

from tests.converters.layers.parity import assert_parity, compiled, randn


@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign):
    def branch(x, w):
        return torch.cond(x.sum() > 0, lambda x: x.sin() @ w, lambda x: x * 2, (x,))

    def reference(x, w):
        return x.sin() @ w if sign > 0 else x * 2

    assert_parity(branch, sign * randn(3, 3).abs(), randn(3, 3), reference=reference)


def test_cond_on_a_size():
    def branch(x):
        return torch.cond(x.shape[0] > 3, torch.sin, torch.cos, (x,))

    fast = compiled(branch, dynamic=True)
    torch.testing.assert_close(fast(randn(5)), randn(5).sin())
    torch.testing.assert_close(fast(randn(2)), randn(2).cos())


def test_only_the_branch_taken_can_raise():
    def branch(take, x, i):
        return torch.cond(take, lambda: x[i], lambda: x[:1] * 2)

    fast, x, bad = compiled(branch), randn(3), torch.tensor([7])
    torch.testing.assert_close(fast(torch.tensor(False), x, bad), x[:1] * 2)
    with pytest.raises(IndexError):
        fast(torch.tensor(True), x, bad)


@pytest.mark.parametrize("limit", [0, 4])
def test_while_loop(limit):
    def loop(n, x):
        return while_loop(lambda i, x: i < n, lambda i, x: (i + 1, x * 1.5 + i), (n * 0, x))

    def reference(n, x):
        for i in range(limit):
            x = x * 1.5 + i
        return n, x

    assert_parity(loop, torch.tensor(limit), randn(3), grad=False, reference=reference)


def test_bad_index_ends_a_while_loop():
    def search(x):
        start = torch.zeros(1, dtype=torch.long)
        return while_loop(lambda i: x[i].sum() > 0, lambda i: (i + 1,), (start,))

    with pytest.raises(IndexError):
        compiled(search)(torch.ones(3))


def test_scan():
    def step(h, x, w):
        h = torch.tanh(h @ w + x)
        return h, h * 2

    def reference(h, xs, w):
        outs = []
        for x in xs:
            h, out = step(h, x, w)
            outs.append(out)
        return h, torch.stack(outs)

    def loop(h, xs, w):
        return scan(lambda h, x: step(h, x, w), h, xs)

    assert_parity(loop, randn(2, 3), randn(5, 2, 3), randn(3, 3), reference=reference)


def test_each_scan_step_draws_its_own_numbers():
    def loop(xs):
        return scan(lambda h, x: (h + 1, torch.rand_like(x)), xs.new_zeros(()), xs)[1]

    assert compiled(loop)(torch.zeros(4, 3)).unique().numel() == 12


def test_map():
    def mapped(xs, w):
        return map_rows(lambda x, w: (x @ w).sin(), xs, w)

    assert_parity(mapped, randn(4, 3), randn(3, 2), reference=lambda xs, w: (xs @ w).sin())


def test_associative_scan():
    def running_product(x):
        return associative_scan(lambda a, b: a * b, x, 1, combine_mode="generic")

    assert_parity(running_product, randn(2, 5), grad=False, reference=lambda x: x.cumprod(1))


def test_nested_compile_region():
    @torch.compiler.nested_compile_region
    def block(x, w):
        return (x @ w).tanh()

    assert_parity(lambda x, w: block(block(x, w), w), randn(2, 3), randn(3, 3))


def test_custom_autograd_function():
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0].abs() < 1)

    assert_parity(lambda x: StraightThrough.apply(x) * 3, randn(8))


def test_function_transforms():
    def loss(w, x):
        return (x @ w).tanh().sum()

    def transforms(w, xs):
        return [
            torch.func.vmap(torch.func.grad(loss), (None, 0))(w, xs),
            torch.func.jvp(lambda w: loss(w, xs), (w,), (w * 2,)),
            torch.func.jacrev(lambda w: (xs @ w).sin())(w),
            torch.func.hessian(loss)(w, xs),
        ]

    assert_parity(transforms, randn(3), randn(4, 3), grad=False)


@pytest.mark.parametrize(
    "noise",
    [lambda x: F.dropout(x, 0.5), lambda x: x * torch.rand_like(x)],
    ids=["dropout", "rand"],
)
def test_checkpointed_backward_sees_the_same_random_numbers(noise):
    def block(x):
        return checkpoint(lambda x: noise(x * 3).square(), x, use_reentrant=False)

    x = (randn(256).abs() + 1).requires_grad_()
    out = compiled(block)(x)
    out.sum().backward()
    assert (out / x.square()).std() > 1
    torch.testing.assert_close(x.grad, 2 * out / x)
