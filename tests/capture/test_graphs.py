"""What Dynamo hands over: graph breaks, symbolic sizes, numbers, gradients and modes."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.helpers import assert_matches_eager, compile_strict, counted, heavy_torch_ops, on_xla


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 3))


def test_module_compile_runs_forward_and_backward_on_xla():
    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    model, x = Net(*mlp()), torch.randn(4, 6)
    reference = copy.deepcopy(model)
    model.compile(backend="xla_jax")
    with on_xla() as grown:
        model(x).square().sum().backward()
    reference(x).square().sum().backward()
    assert grown.xla_calls == 2
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert heavy_torch_ops(lambda: model(x).sum().backward()) == []
    assert heavy_torch_ops(lambda: reference(x))


def test_a_graph_break_leaves_both_sides_on_xla_with_gradients():
    def fn(x):
        y = x.sin()
        return y.exp() if y.sum() > 0 else y.cos()

    compiled = compile_strict(fn, fullgraph=False)
    for sign in (1, -1):
        x = (sign * torch.rand(5)).requires_grad_()
        with on_xla() as grown:
            actual = torch.autograd.grad(compiled(x).sum(), x)
        assert grown.xla_calls == 4
        assert_close(actual, torch.autograd.grad(fn(x).sum(), x))


def test_one_symbolic_graph_serves_many_sizes_with_gradients():
    def fn(x):
        rows, columns = x.shape
        y = torch.cat([x, x[: rows // 2]]) * torch.arange(columns) / columns**0.5
        return y.reshape(-1)[1:], rows * 2 + columns

    compiled = compile_strict(fn, dynamic=True)
    for i, shape in enumerate([(6, 4), (9, 5), (6, 4), (8, 8)]):
        x = torch.randn(shape, requires_grad=True)
        with on_xla(), torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            actual = compiled(x)
            grad = torch.autograd.grad(actual[0].square().sum(), x)
        assert_close(actual, fn(x))
        assert_close(grad, torch.autograd.grad(fn(x)[0].square().sum(), x))


def test_backward_uses_the_sizes_of_its_own_forward():
    compiled = compile_strict(lambda x: x.sin().mean(0), dynamic=True)
    inputs = [torch.randn(n, 2, requires_grad=True) for n in (3, 7)]
    with on_xla():
        sum(compiled(x).sum() for x in inputs).backward()
    assert_close([x.grad for x in inputs], [x.cos() / len(x) for x in inputs])


def test_symbolic_strides_and_offsets_are_read_on_each_call():
    compiled, base = compile_strict(lambda x: x[1:] * 2, dynamic=True), torch.randn(12, 20)
    for x in (base[:4, :5], base[2:6, 3:8], base[::3, ::4], base[::2, ::2][:4, :5]):
        with on_xla():
            assert_close(compiled(x), x[1:] * 2)


@pytest.mark.parametrize("values", [[2, 3, 5, -7, 2**40], [0.5, 1.5, 0.1, -2.25, 1e-9]])
@pytest.mark.parametrize("cache_dir", [False, None])
def test_a_changing_number_needs_no_new_program(values, cache_dir):
    def fn(x, n):
        return (x * n + n) / (n + 1)

    compiled, x = compile_strict(fn, cache_dir=cache_dir), torch.randn(5, dtype=torch.float64)
    for i, n in enumerate(values):
        with on_xla() as grown:
            assert_close(compiled(x, n), fn(x, n), rtol=1e-14, atol=0)
        assert i < 2 or grown.xla_compiles + grown.cache_hits == 0


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (lambda x, n: x[n:] + 1, [2, 3, 4]),
        (lambda x, n: x[n] + 1, [2, 3, -4]),
        (lambda x, n: x.roll(n), [2, 3, 4]),
        (lambda x, n: torch.full((2,), n) + x[:2], [2, 3, 4]),
        (lambda x, n: x.add(x, alpha=n), [0.5, 1.5, 2.5]),
        (lambda x, n: x.clamp(min=n), [0.5, -0.5, 0.25]),
        (lambda x, n: nn.functional.leaky_relu(x, n), [0.5, 0.1, 0.25]),
        (lambda x, n: x.abs() ** n, [0.5, 2.0, 2.5]),
        (lambda x, n: (x * 10).int() * n, [0.5, 1.5, 2.5]),
        (lambda x, n: (x * 10).int() // n + n % 3, [2, -3, -4]),
    ],
)
def test_a_changing_number_is_never_stale(fn, values):
    compiled, x = compile_strict(fn, cache_dir=None), torch.randn(8)
    for n in values:
        with on_xla():
            assert_close(compiled(x, n), fn(x, n))


def test_scalar_empty_and_absent_values():
    def fn(scalar, empty, unused):
        return scalar + 1, empty * 2, empty.sum(0), None, 3, torch.tensor([1.0, 2.0]) * scalar

    assert_matches_eager(fn, torch.tensor(2.0), torch.zeros(0, 3), torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_eagers_dtypes_and_gradients(dtype):
    model, x = mlp(), torch.randn(4, 6)

    def outcome(run):
        with torch.autocast("cpu", dtype=dtype):
            y = run(x)
        return y, torch.autograd.grad(y.float().sum(), list(model.parameters()))

    with on_xla():
        actual = outcome(compile_strict(model))
    assert actual[0].dtype == dtype
    step = torch.finfo(dtype).eps
    assert_close(actual, outcome(model), rtol=step, atol=step)


def test_autocast_inside_the_function_and_turned_off_within_it():
    def fn(x):
        with torch.autocast("cpu"):
            low = x @ x
            with torch.autocast("cpu", enabled=False):
                return low, x @ x

    assert_matches_eager(fn, torch.randn(4, 4))


def test_inference_mode_before_and_after_ordinary_calls():
    model, x = mlp(), torch.randn(4, 6)
    compiled = compile_strict(model)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.inference_mode):
        with mode(), on_xla():
            actual, expected = compiled(x), model(x)
        assert_close(actual, expected)
        assert actual.is_inference() == expected.is_inference()
        assert actual.requires_grad == expected.requires_grad


def test_state_made_in_inference_mode_is_updated():
    step = compile_strict(lambda state: state.add_(1).sum())
    with torch.inference_mode(), on_xla():
        state = torch.zeros(4096)
        assert [step(state).item() for _ in range(4)] == [4096, 8192, 12288, 16384]
    assert state.eq(4).all()


def test_backward_twice_with_a_retained_graph_and_an_expanded_gradient():
    x = torch.randn(3, 4, requires_grad=True)
    with on_xla():
        y = compile_strict(lambda x: x.exp().sin())(x)
        y.sum().backward(retain_graph=True)
        y.backward(torch.ones(4, 3).t())
    assert_close(x.grad, 2 * x.exp().cos() * x.exp())


def test_gradients_that_are_equal_do_not_share_memory():
    a, b = (torch.ones(3, requires_grad=True) for _ in range(2))
    compiled = compile_strict(lambda a, b: (a + b).sin().sum())
    with on_xla():
        compiled(a, b).backward()
        compiled(a, b).backward()
    assert_close((a.grad, b.grad), (2 * (a + b).cos(),) * 2)


def test_the_default_dtype_is_followed():
    def fn(x):
        return x / 3 + torch.ones(2)

    compiled, x = compile_strict(fn, cache_dir=None), torch.arange(2)
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            with on_xla():
                assert_close(compiled(x), fn(x))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_default_device_does_not_reach_the_runtime():
    def fn(x, state):
        return x[1:].sin() + state.add_(1)[0]

    compiled, x, state = compile_strict(fn), torch.randn(4)[1:], torch.zeros(4096)
    with torch.device("meta"), on_xla():
        results = [compiled(x, state) for _ in range(3)]
    assert_close(results, [x[1:].sin() + n for n in (1, 2, 3)])


def test_a_function_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(4).as_subclass(Tagged)
    with on_xla():
        y = compile_strict(lambda x: x.sin() + 1)(x)
    assert type(y) is Tagged
    assert_close(y, x.sin() + 1)


@pytest.mark.parametrize("cache_dir", [False, None])
def test_a_wrapper_subclass_runs_its_inner_tensors_on_xla(cache_dir):
    from torch.testing._internal.two_tensor import TwoTensor

    a, b = torch.randn(4), torch.randn(4)
    with on_xla():
        y = compile_strict(lambda x: x.sin() * 2, cache_dir=cache_dir)(TwoTensor(a, b))
    assert_close((y.a, y.b), (a.sin() * 2, b.sin() * 2))


def test_stats_is_a_snapshot_of_what_ran():
    compiled, x = compile_strict(lambda x: x + 1), torch.ones(2)
    with counted() as grown:
        for _ in range(3):
            compiled(x)
    assert vars(grown) == dict(
        xla_compiles=1, cache_hits=0, xla_calls=3, torch_calls=0, traces=0, fallback_ops={}
    )
