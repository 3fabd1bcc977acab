"""What XLA cannot take, or has not compiled yet, runs in PyTorch and says so."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import counted, heavy_torch_ops, on_xla
from torch2xla._support import bounded
from torch2xla.errors import FallbackWarning
from torch2xla.runtime.sizes import ladder


def compile_with(fn, dynamic=None, **options):
    options = {"cache_dir": False, **options}
    return torch.compile(fn, backend="xla_jax", dynamic=dynamic, options=options)


@torch.library.custom_op("backend_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * 3)


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda ctx, grad: triple(grad))


@torch.library.custom_op("backend_tests::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def around_a_custom_op(x):
    return triple(x @ x) @ x


def test_an_op_with_no_converter_runs_between_programs_with_one_warning():
    compiled, x = compile_with(around_a_custom_op), torch.randn(4, 4)
    with pytest.warns(FallbackWarning) as caught, counted() as grown:
        for _ in range(3):
            assert_close(compiled(x), around_a_custom_op(x))
        compiled(x.double())
    (message,) = [str(w.message) for w in caught if w.category is FallbackWarning]
    assert "backend_tests.triple" in message and "return triple(x @ x) @ x" in message
    assert f"{__file__}:{around_a_custom_op.__code__.co_firstlineno + 1}" in message
    assert (grown.xla_calls, grown.fallback_ops) == (8, {"backend_tests.triple.default": 4})
    assert heavy_torch_ops(lambda: compiled(x)) == []


@pytest.mark.filterwarnings("ignore::torch2xla.errors.FallbackWarning")
class TestAnswers:
    def test_gradients_pass_through_a_fallback(self):
        x = torch.randn(4, 4, requires_grad=True)
        with counted() as grown:
            actual = torch.autograd.grad(compile_with(around_a_custom_op)(x).sum(), x)
        assert_close(actual, torch.autograd.grad(around_a_custom_op(x).sum(), x))
        assert grown.xla_calls == 4

    def test_a_custom_op_that_writes_its_input(self):
        def fn(x):
            before = x * 2
            bump(x[1:])
            return before + x

        ours, theirs, compiled = torch.zeros(4096), torch.zeros(4096), compile_with(fn)
        with counted() as grown:
            assert_close([compiled(ours) for _ in range(3)], [fn(theirs) for _ in range(3)])
        assert_close(ours, theirs)
        assert grown.xla_calls and grown.fallback_ops

    def test_sizes_that_depend_on_data(self):
        def fn(x):
            return (x * 2)[x > 0].cos().sum() + x.argmax().item()

        compiled = torch.compile(fn, backend="xla_jax", fullgraph=True)
        for x in (torch.randn(9), -torch.ones(9), torch.ones(9), torch.eye(9)[4]):
            with counted() as grown:
                assert_close(compiled(x), fn(x))
            assert grown.xla_calls and grown.fallback_ops

    def test_a_fallback_is_not_autocast_twice(self):
        def fn(x):
            with torch.autocast("cpu", enabled=False):
                return (x @ x.t()).sum(0)

        compiled = compile_with(fn, dynamic=True, new_shapes="torch")
        with torch.autocast("cpu"), counted() as grown:
            for x in (torch.randn(3, 4), torch.randn(5, 4)):
                assert_close(compiled(x), fn(x))
        assert (grown.xla_calls, grown.torch_calls) == (1, 1)

    def test_a_new_shape_in_torch_writes_state_and_gives_gradients(self):
        def fn(x, a, b):
            old = a.clone()
            a.copy_(b * 1)
            b.copy_(old + x.detach().sum())
            return x.sin() * old[0]

        compiled = compile_with(fn, dynamic=True, new_shapes="torch")
        ours, theirs = ([torch.ones(4096), torch.zeros(4096)] for _ in range(2))
        with counted() as grown:
            for size in (3, 3, 3, 5, 3, 6):
                x = torch.randn(size, requires_grad=True)
                actual, expected = compiled(x, *ours), fn(x, *theirs)
                assert_close((actual, ours), (expected, theirs))
                assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))
        assert (grown.xla_calls, grown.torch_calls) == (8, 4)

    def test_a_sparse_gradient(self):
        model, ids = nn.Embedding(5, 3, sparse=True), torch.tensor([1, 1, 4])
        with counted() as grown:
            compile_with(lambda ids: model(ids).sin())(ids).sum().backward()
        (expected,) = torch.autograd.grad(model(ids).sin().sum(), model.weight)
        assert grown.xla_calls and model.weight.grad.is_sparse
        assert_close(model.weight.grad.to_dense(), expected.to_dense())


def test_strict_raises_in_place_of_a_fallback():
    with pytest.raises(torch2xla.Error) as caught:
        compile_with(around_a_custom_op, strict=True)(torch.ones(2, 2))
    cause, where, remedy = str(caught.value).splitlines()
    assert "backend_tests.triple" in cause and "return triple(x @ x) @ x" in where
    assert "strict=True" in remedy and "register_converter" in remedy


def run_sizes(compiled, sizes):
    """Where each call ran."""
    places = []
    for size in sizes:
        x = torch.randn(size)
        with counted() as grown:
            assert_close(compiled(x), unpaddable(x))
        places.append("xla" if grown.xla_calls else "torch" * grown.torch_calls)
    return places


def unpaddable(x):
    return x.mode(0)[0]


@pytest.mark.parametrize("options", [{"new_shapes": "compile"}, {"strict": True}])
def test_every_shape_can_be_compiled_once(options):
    with on_xla() as grown, warnings.catch_warnings(action="error", category=FallbackWarning):
        run_sizes(compile_with(unpaddable, dynamic=True, **options), [3, 4, 5, 4, 3])
    assert grown.xla_compiles == 3


@pytest.mark.parametrize("policy", ["auto", "torch"])
def test_a_new_shape_runs_in_torch_with_one_warning(policy):
    compiled, waits = (
        compile_with(unpaddable, dynamic=True, new_shapes=policy),
        ladder.RECENT_USES - 1,
    )
    with pytest.warns(FallbackWarning, match="new shape") as caught:
        places = run_sizes(compiled, [3, *[4] * (waits + 2), 5, 3])
    later = "xla" if policy == "auto" else "torch"
    assert places == ["xla", *["torch"] * waits, later, later, "torch", "xla"]
    assert [w.category for w in caught].count(FallbackWarning) == 1


def test_a_graph_with_random_ops_compiles_every_shape():
    compiled = compile_with(torch.rand_like, dynamic=True, new_shapes="torch")
    with on_xla() as grown:
        assert [len(compiled(torch.ones(n))) for n in (3, 4)] == [3, 4]
    assert grown.xla_compiles == 2


def test_the_table_of_programs_drops_the_least_recently_used(monkeypatch):
    monkeypatch.setattr(bounded, "MAX_ENTRIES", 2)
    compiled = compile_with(unpaddable, dynamic=True, new_shapes="compile")
    with on_xla() as grown:
        run_sizes(compiled, [3, 4, 3, 5, 3, 4])
    assert grown.xla_compiles == 4
