"""freeze=True gives eager's answers for the weights as they were at the first call."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torch2xla
from tests.helpers import compile_strict, on_xla
from torch2xla.runtime.weights import frozen as freeze

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def ops(monkeypatch):
    """The ops that are left to run on each call."""
    found, fold = [], freeze.fold

    def spy(*args):
        folded = fold(*args)
        found.extend(node.target for node in folded.main.nodes)
        return folded

    monkeypatch.setattr(freeze, "fold", spy)
    return found


class Model(nn.Module):
    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part)
        for tensor in self.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.2, 1).mul_(0.5)
        self.eval()

    def forward(self, x):
        return self.fn(self, x)


def assert_frozen_matches(model, *inputs, **options):
    reference, compiled = copy.deepcopy(model), compile_strict(model, freeze=True, **options)
    for x in inputs * 2:
        with on_xla():
            assert_close(compiled(x), reference(x), check_stride=True)
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-6)


def conv_then_norm(m, x):
    return m.norm(m.conv(x)).relu()


@pytest.mark.parametrize(
    ("conv", "affine", "fn", "folds"),
    [
        (lambda: nn.Conv2d(4, 6, 3), True, conv_then_norm, True),
        (lambda: nn.Conv2d(4, 6, 3, bias=False, groups=2), False, conv_then_norm, True),
        (lambda: nn.ConvTranspose2d(4, 6, 3), True, conv_then_norm, False),
        (lambda: nn.Conv2d(4, 6, 1), True, lambda m, x: m.norm(y := m.conv(x)) + y, False),
        (lambda: nn.Conv2d(4, 6, 1), True, lambda m, x: (m.norm(m.conv(x)), m.conv(-x)), True),
    ],
)
def test_a_batch_norm_folds_into_its_convolution(conv, affine, fn, folds, ops):
    model = Model(fn, conv=conv(), norm=nn.BatchNorm2d(6, affine=affine))
    assert_frozen_matches(model, torch.randn(2, 4, 5, 5))
    assert (aten._native_batch_norm_legit_no_training.default not in ops) == folds


@pytest.mark.parametrize("dynamic", [False, True])
def test_projections_of_one_input_merge(dynamic, ops):
    parts = dict(q=nn.Linear(8, 8), k=nn.Linear(8, 4, bias=False), v=nn.Linear(8, 6))
    model = Model(lambda m, x: (m.q(x), m.k(x).sin(), m.v(x)), **parts)
    inputs = [torch.randn(2, n, 8) for n in (3, 5)[: 1 + dynamic]]
    assert_frozen_matches(model, *inputs, dynamic=dynamic, kernels=False)
    assert ops.count(aten.addmm.default) + ops.count(aten.mm.default) == 1


def test_work_on_weights_alone_is_done_once(ops):
    model = Model(lambda m, x: x @ m.w.exp().t().chunk(2, 1)[1], w=nn.Parameter(torch.ones(4, 3)))
    assert_frozen_matches(model, torch.randn(2, 3))
    assert aten.exp.default not in ops


@pytest.mark.parametrize("cache_dir", [False, None])
def test_later_edits_are_not_seen_and_each_model_has_its_own_snapshot(cache_dir):
    x = torch.randn(2, 4)
    for _ in range(2):
        torch.compiler.reset()
        models = [nn.Linear(4, 4), nn.Linear(4, 4)]
        expected = [model(x) for model in models]
        compiled = [compile_strict(model, freeze=True, cache_dir=cache_dir) for model in models]
        with on_xla():
            assert_close([run(x) for run in compiled], expected)
            models[0].weight.zero_()
            assert_close([run(x) for run in compiled], expected)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.first(x) if x.ndim == 2 else self.second(x)


@pytest.mark.parametrize("make", [torch2xla.wrap, compile_strict])
def test_later_sizes_and_branches_use_the_first_snapshot(make):
    model, inputs = Branches(), [torch.randn(size) for size in [(3, 4), (5, 4), (3, 4), (4,)]]
    reference, frozen = copy.deepcopy(model), make(model, freeze=True)
    with on_xla():
        for x in inputs:
            assert_close(frozen(x), reference(x))
            model.load_state_dict(Branches().state_dict())
            model.first.bias.data = torch.randn(4)


def test_each_wrapper_keeps_its_own_snapshot():
    model, x = nn.Linear(4, 4), torch.ones(4)
    with on_xla():
        earlier = torch2xla.wrap(model, freeze=True)
        expected = earlier(x)
        model.weight.zero_()
        for later in (torch2xla.wrap(model, freeze=True), compile_strict(model, freeze=True)):
            assert_close((later(x), earlier(x)), (model(x), expected))
    assert b"torch2xla" not in pickle.dumps(model).replace(b"_torch2xla_tag", b"")


def test_a_new_model_at_a_dead_ones_address_gets_its_own_snapshot():
    run = compile_strict(lambda model, x: model(x), freeze=True)
    x, alive = torch.ones(4), []
    for n in range(6):
        model = nn.Linear(4, 4, bias=False)
        with on_xla():
            assert_close(run(model, x), model(x))
        alive += [model.share_memory()] * (n % 2)  # moving frees the old memory too
        del model


def test_a_snapshot_dies_with_its_model(monkeypatch):
    taken, take = [], freeze._Frozen._take

    def spy(*args):
        snapshot = take(*args)
        taken.extend(map(weakref.ref, snapshot.constants))
        return snapshot

    monkeypatch.setattr(freeze._Frozen, "_take", spy)
    model = nn.Linear(4, 4)
    with on_xla():
        compile_strict(lambda model, x: model(x), freeze=True)(model, torch.ones(4))
    del model
    gc.collect()
    assert taken and not any(constant() is not None for constant in taken)


def test_written_buffers_stay_live():
    def fn(m, x):
        m.total[1:].add_(x[1:] * m.w)
        return m.total * 2

    model = Model(fn, w=nn.Parameter(torch.ones(())), total=nn.Buffer(torch.zeros(4096)))
    assert_frozen_matches(model, torch.randn(4096), torch.randn(4096))


def test_a_buffer_written_beyond_a_graph_break_stays_live():
    def fn(m, x):
        y = x * m.steps.exp()
        torch._dynamo.graph_break()
        m.steps.add_(1)
        return y + 1

    model = Model(fn, steps=nn.Buffer(torch.zeros(())))
    assert_frozen_matches(model, torch.randn(3), torch.randn(3), fullgraph=False)


def test_a_buffer_that_each_call_replaces_is_folded_only_once(ops):
    def fn(m, x):
        m.hidden = m.hidden.exp() * m.w.sin() + x
        return m.hidden + 1

    model = Model(fn, w=nn.Parameter(torch.ones(3)), hidden=nn.Buffer(torch.zeros(3)))
    assert_frozen_matches(model, torch.randn(3), torch.randn(3))
    assert ops.count("output") == 2 and aten.sin.default not in ops


def test_results_and_random_draws_are_not_shared_between_calls():
    model = Model(lambda m, x: (m.w * 2, torch.rand_like(m.w) + x), w=nn.Parameter(torch.ones(8)))
    compiled, x = compile_strict(model, freeze=True), torch.zeros(8)
    with on_xla():
        first = compiled(x)
        first[0].zero_()
        second = compiled(x)
    assert_close(second[0], model.w * 2)
    assert not torch.equal(first[1], second[1])


def test_a_dispatch_mode_sees_eagers_ops():
    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    wrapped = torch2xla.wrap(model, freeze=True)
    with on_xla():
        wrapped(x)
    with FlopCounterMode(display=False) as counter:
        assert_close(wrapped(x), model(x))
    assert counter.get_total_flops() == 2 * (2 * 2 * 4 * 4)


def test_a_call_that_needs_gradients_is_refused():
    with torch.enable_grad(), pytest.raises(torch2xla.Error, match=r"torch\.no_grad"):
        compile_strict(nn.Linear(2, 2), freeze=True)(torch.ones(2))
