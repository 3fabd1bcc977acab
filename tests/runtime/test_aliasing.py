"""Mutation, aliasing and strides are eager's."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import compile_strict, counted, on_xla
from torch2xla.errors import FallbackWarning

# Enough calls, and enough bytes, for written inputs to move into XLA's buffers.
CALLS, SIDE = 4, 40


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old + 1)
    return ()


def write_through_views(a, b):
    a[1:].add_(b[:-1])
    a.t()[0] = 7
    return (a[2], b * 2)


def shift(a, b):
    a[1:] = a[:-1].clone()
    return (a.reshape(-1) + 0,)


def return_old_and_new(a, b):
    old = a.clone()
    return old, a.add_(1), a.clone()


def same_value_twice(a, b):
    value = a + b
    a.copy_(value)
    b.copy_(value)
    return (value,)


def views_of_a_result(a, b):
    y = a + b
    return y, y[1:], y.t(), y.view(-1)[::3], y.detach(), y.view(torch.int32), *y.split(30)


def copy_an_input(a, b):
    a.copy_(b)
    return (b.add_(1) * 2,)


FUNCTIONS = {
    **{fn.__name__: fn for fn in (swap, write_through_views, shift, return_old_and_new)},
    **{fn.__name__: fn for fn in (same_value_twice, views_of_a_result, copy_an_input)},
    "clones": lambda a, b: (a.clone(), a.clone(), a * 1, b + 0),
    "equal_results": lambda a, b: (a + b, a + b, torch.ones(3), torch.ones(3)),
    "views_of_inputs": lambda a, b: (a, a[1], b.t(), b[:, :1].expand(-1, 3), a + b),
    "metadata": lambda a, b: ((a + 1).t_().mul_(2), b.sin().unsqueeze_(0)),
    "out_argument": lambda a, b: (torch.add(a, 1, out=b),),
    "constant": lambda a, b: (torch.tensor([1.0, 2.0]), a.zero_()),
    "strides": lambda a, b: (a.t() * 2, a.t().contiguous(), (a + b)[::2], a[:, None].sin()),
}


def layout(tensors):
    """Each tensor's strides and offset, and which pairs share a storage."""
    storages = [t.untyped_storage().data_ptr() for t in tensors]
    shared = [a == b for a, b in itertools.combinations(storages, 2)]
    return [(t.stride(), t.storage_offset()) for t in tensors], shared


@pytest.mark.parametrize("name", FUNCTIONS)
def test_repeated_calls_match_eager_in_values_and_layout(name):
    fn, ours = FUNCTIONS[name], [torch.randn(SIDE, SIDE) for _ in range(2)]
    theirs, compiled = copy.deepcopy(ours), compile_strict(fn, dynamic=False)
    for _ in range(CALLS):
        with on_xla():
            actual = [*compiled(*ours), *ours]
        expected = [*fn(*theirs), *theirs]
        assert_close(actual, expected)
        assert layout(actual) == layout(expected)
        # A result is the caller's to change: the next call must not notice.
        for outputs in (actual[:-2], expected[:-2]):
            for output in outputs:
                if output.is_floating_point() and 0 not in output.stride():
                    output.mul_(0.5)
        assert_close(actual, expected)
        del actual, outputs
        output = None


LAYOUTS = {
    "transposed": lambda base: base.t(),
    "stepped": lambda base: base[::2, ::3],
    "offset": lambda base: base.view(-1)[1:],
    "expanded": lambda base: base[:1].expand(5, -1),
    "overlapping": lambda base: base.view(-1).unfold(0, 4, 2),
    "channels_last": lambda base: base.view(2, 4, 10, 20).permute(0, 3, 1, 2),
    "conjugate": lambda base: base.view(torch.complex64).conj(),
    "negated": lambda base: base.view(torch.complex64).conj().imag,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_input_layout_is_read_afresh_and_gives_eagers_strides(name):
    base = torch.randn(SIDE, SIDE)
    x, compiled = LAYOUTS[name](base), compile_strict(lambda x: x * 2)
    for _ in range(2):
        with on_xla():
            assert_close(compiled(x), x * 2, check_stride=True)
        base.add_(1)


@pytest.mark.parametrize("name", ["transposed", "stepped", "offset", "channels_last", "conjugate"])
def test_a_write_to_a_view_reaches_its_base_and_nothing_else(name):
    def fn(x):
        x.mul_(2).add_(1 + 1j if x.is_complex() else 1)

    ours = torch.randn(SIDE, SIDE)
    theirs, compiled = ours.clone(), compile_strict(fn)
    for _ in range(CALLS):
        with on_xla():
            compiled(LAYOUTS[name](ours))
        fn(LAYOUTS[name](theirs))
    assert_close(ours, theirs)


@pytest.mark.parametrize("cache_dir", [False, None])
@pytest.mark.parametrize(
    "arguments", [lambda x: (x, x), lambda x: (x[1:], x[:-1]), lambda x: (x[:20], x[20:])]
)
def test_a_write_is_seen_through_another_argument(arguments, cache_dir):
    def fn(a, b):
        a.add_(1)
        return b * 2

    ours = torch.randn(SIDE, SIDE)
    theirs = ours.clone()
    # This leaves in the cache a graph for arguments that share nothing.
    compile_strict(fn, cache_dir=cache_dir)(*(t.clone() for t in arguments(ours)))
    torch.compiler.reset()
    compiled = compile_strict(fn, cache_dir=cache_dir)
    for _ in range(CALLS):
        with on_xla():
            assert_close(compiled(*arguments(ours)), fn(*arguments(theirs)))
    assert_close(ours, theirs)


def test_arguments_that_overlap_only_in_a_later_call():
    def fn(a, b):
        a.add_(1)
        return b * 2

    ours, apart = torch.randn(9), (torch.ones(8), torch.ones(8))
    theirs, compiled = ours.clone(), torch.compile(fn, backend="xla_jax")
    with counted() as grown, pytest.warns(FallbackWarning, match="overlaps another"):
        compiled(*apart)
        assert_close(compiled(ours[1:], ours[:-1]), fn(theirs[1:], theirs[:-1]))
        compiled(*torch.ones(2, 8))
    assert (grown.xla_calls, grown.torch_calls) == (2, 1)

    strict = compile_strict(fn)
    strict(*apart)
    with pytest.raises(torch2xla.Error, match="overlaps another"):
        strict(ours[1:], ours[:-1])
    assert_close(ours, theirs)


def test_batch_norm_statistics_follow_eager():
    model = nn.Sequential(nn.Linear(3, 1024), nn.BatchNorm1d(1024))
    reference, compiled = copy.deepcopy(model), compile_strict(model)
    for _ in range(CALLS):
        x = torch.randn(16, 3)
        with on_xla():
            compiled(x).sum().backward()
        reference(x)
    assert_close(model.state_dict(), reference.state_dict())


def test_a_write_to_an_input_that_needs_gradients():
    def outcome(run):
        leaf = torch.linspace(0, 1, 5, requires_grad=True)
        x = leaf * 2
        y = run(x)
        return x, y, torch.autograd.grad((x * y).sum(), leaf)

    def fn(x):
        return x.mul_(3).sin()

    with on_xla():
        assert_close(outcome(compile_strict(fn)), outcome(fn))


def test_a_result_can_be_changed_in_place_under_autograd():
    x = torch.randn(3, 4, requires_grad=True)
    with on_xla():
        y = compile_strict(lambda x: x.t() * 2)(x)
        y.mul_(3).sum().backward()
    assert y._base is None
    assert_close(x.grad, torch.full((3, 4), 6.0))


def reshaped_then_written(x):
    y = x.reshape(-1)  # a copy, since x is transposed
    tail = y[2:]
    y.add_(1)
    return y, tail


def product_and_its_rows(x):
    y = x[None].expand(2, 4, 3) @ x.t()
    row = y[1]
    y[0, y.shape[1] // 2 :] = 0.5
    return y, row


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [reshaped_then_written, product_and_its_rows])
def test_results_that_share_memory_in_eager_do_here(fn, dynamic):
    x = torch.randn(3, 4).t()
    with on_xla():
        whole, part = compile_strict(fn, dynamic=dynamic)(x)
    assert_close((whole, part), fn(x))
    whole.fill_(7)
    assert part.eq(7).all()


@pytest.mark.parametrize("grow", [lambda x, y: torch.add(x, 1, out=y), lambda x, y: y.resize_(8)])
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_tensor_made_in_the_graph_can_grow(grow):
    def fn(x):
        y = x[:2] * 2
        grow(x, y)
        return y[:2], y.shape

    with counted() as grown:
        assert_close(torch.compile(fn, backend="xla_jax")(torch.ones(8)), fn(torch.ones(8)))
    assert grown.xla_calls
