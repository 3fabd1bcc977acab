"""A wrapper is compiled by every way in, and is still the module."""

import copy
import gc
import inspect
import io
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, PartitionSpec
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import counted, heavy_torch_ops, on_xla
from torch2xla import unwrap, wrap
from torch2xla.capture.dynamo.settings import FORMAT_VERSION, Settings
from torch2xla.runtime.program import Program

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.scale = 2
        self.child = nn.Linear(4, 4)
        self.stack = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 4)})

    def forward(self, x: torch.Tensor, shift: float = 0.0):
        return self.child(super().forward(x)) * self.scale + shift

    def by_call(self, x):
        return self(x)

    def by_forward(self, x):
        return self.forward(x)

    def by_super(self, x):
        return super().forward(x)

    def by_child(self, x):
        return self.child(x)

    def by_containers(self, x):
        for layer in (*self.stack, self.stack[0], *self.stack[1:], *self.heads.values()):
            x = layer(x)
        return next(self.children())(x)


class Broken(nn.Linear):
    def forward(self, x):
        x = x @ self.weight
        torch._dynamo.graph_break()
        return x @ self.weight


@pytest.fixture
def x():
    return torch.randn(2, 4)


@torch.no_grad()
def test_every_way_in_is_compiled_and_the_original_is_not(x):
    model = Net()
    fast = wrap(model, strict=True)
    for way in ("__call__", "forward", *(name for name in vars(Net) if name.startswith("by_"))):
        with counted() as grown:
            expected = getattr(model, way)(x)
        assert grown.xla_calls == 0
        with on_xla():
            assert_close(getattr(fast, way)(x), expected)
        assert heavy_torch_ops(lambda: getattr(fast, way)(x)) == [], way  # noqa: B023


def test_unwrapping_and_wrapping_again(x):
    model = Net()
    fast = wrap(model, strict=True)
    assert unwrap(fast) is fast._orig_mod is unwrap(model) is model
    assert wrap(fast) is wrap(fast, strict=True) is fast
    assert unwrap(wrap(fast, fullgraph=True)) is model
    assert unwrap(wrap(torch.compile(model, backend="eager"))) is model


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (nn.ReLU(), {"strcit": True}, "Did you mean 'strict'"),
        (nn.ReLU(), {"fullgraph": "yes"}, "fullgraph"),
        (nn.ReLU(), {"dynamic": 2}, "dynamic"),
        (nn.ReLU, {}, "module or a function"),
        (None, {}, "module or a function"),
    ],
)
def test_bad_arguments_raise_at_once(model, arguments, message):
    with pytest.raises(torch2xla.Error, match=message):
        wrap(model, **arguments)


def test_a_sparse_input_is_not_left_in_pytorch_in_silence(x):
    def product(a, b):
        return a @ b

    sparse = torch.eye(2).to_sparse()
    with pytest.raises(torch2xla.Error, match="sparse tensor keeps this code in PyTorch"):
        wrap(product, strict=True)(sparse, x)
    with pytest.warns(UserWarning, match="sparse tensor keeps this code in PyTorch"):
        assert_close(wrap(product)(sparse, x), x)


def test_functions_and_methods(x):
    class Holder:
        @wrap
        def double(self, x):
            """Twice."""
            return x * 2

    with on_xla() as grown:
        assert_close(Holder().double(x), x * 2)
        assert_close(pickle.loads(pickle.dumps(wrap(torch.sin)))(x), x.sin())
    assert grown.xla_calls == 2
    assert Holder.double.__doc__ == "Twice."
    assert list(inspect.signature(Holder().double).parameters) == ["x"]
    assert unwrap(wrap(torch.sin)) is torch.sin


def test_it_is_still_the_module():
    model = Net()
    fast = wrap(model)
    assert isinstance(fast, Net) and fast and repr(fast) == repr(model)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    assert fast.eval() is fast and not model.child.training
    assert fast.to(torch.float64) is fast and model.child.weight.dtype == torch.float64
    assert fast.child is fast.child and {model.child: 1}[fast.child]
    fast.scale, fast.other = 3, fast.child
    assert model.scale == 3 and model.other is model.child
    del fast.other
    assert not hasattr(model, "other") and not hasattr(fast, "other")
    assert type(type(fast)()) is type(fast.__class__()) is Net
    kinds = []
    assert fast.apply(lambda module: kinds.append(type(module))) is fast
    assert set(kinds) == {Net, nn.Linear, nn.ModuleList, nn.ModuleDict}
    layers = wrap(nn.Sequential(nn.ReLU(), nn.Tanh()))
    assert len(layers) == 2 and list(layers) == list(unwrap(layers))
    assert not wrap(nn.Sequential())


def test_wrapping_registers_no_subclass():
    registry = []

    class Registered(nn.Module):
        def __init_subclass__(cls):
            registry.append(cls)

        def forward(self, x):
            return x

    class Model(Registered):
        pass

    assert isinstance(wrap(Model()), Model)
    assert registry == [Model]


@torch.no_grad()
def test_later_changes_to_the_model_are_seen(x):
    model = Net()
    fast = wrap(model)

    def check():
        with on_xla():
            assert_close((fast(x), fast.forward(x)), (model(x),) * 2)

    check()
    fast.scale = 5
    check()
    nn.utils.parametrizations.weight_norm(fast.child)
    model.child.parametrizations.weight.original0.mul_(3)
    check()
    before, old = model(x), fast.forward
    fast.forward = lambda x: old(x) + 1
    with on_xla():
        assert_close((fast(x), fast.forward(x)), (before + 1,) * 2)
    fast.forward = old
    with counted() as grown:
        assert_close(model(x), before)
    assert grown.xla_calls == 0


@torch.no_grad()
def test_lazy_and_recurrent_layers(x):
    lazy, lstm = wrap(nn.LazyLinear(3)), wrap(nn.LSTM(4, 3), fullgraph=True)
    with on_xla() as grown:
        assert_close(lazy(x), unwrap(lazy)(x))
        assert_close(lstm(x), unwrap(lstm)(x))
    assert grown.xla_calls == 2
    assert not torch._dynamo.config.allow_rnn and torch._dynamo.config.skip_nnmodule_hook_guards


def test_a_wrapper_inside_compiled_code_joins_its_graph(x):
    fast = wrap(Net())
    outer = nn.Sequential(fast, nn.Tanh())

    def run(x):
        return outer(x) + fast.by_child(x) + fast.forward(x) * fast.scale

    with torch.compiler.set_stance("force_eager"):
        expected = run(x)
    with on_xla() as grown:
        assert_close(torch.compile(run, backend="xla_jax", fullgraph=True)(x), expected)
    assert grown.xla_calls == 1


def saved_and_loaded(fast):
    stream = io.BytesIO()
    torch.save(fast, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@torch.no_grad()
def test_a_duplicate_has_its_own_weights_and_the_same_options(duplicate, x):
    fast = wrap(Net(), strict=True)
    before = fast(x)
    twin = duplicate(fast)
    twin.child.weight.add_(1)
    with on_xla():
        assert_close((fast(x), twin(x)), (before, unwrap(twin)(x)))
    assert not torch.allclose(twin(x), before)
    assert wrap(twin, strict=True) is twin


def test_devices_and_meshes_are_stored_as_plain_data(tmp_path):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))
    specs = {"weight": PartitionSpec(("a", "b"), None), "bias": PartitionSpec()}
    for options in ({"mesh": mesh, "shardings": specs}, {"device": jax.devices()[1]}):
        settings = Settings(True, False, options)
        stored = pickle.dumps(settings.to_plain())
        assert b"jax" not in stored
        assert Settings.from_plain(pickle.loads(stored)) == settings
    assert Settings(given={"cache_dir": tmp_path}).to_plain()["options"]["cache_dir"] == str(
        tmp_path
    )
    with pytest.raises(torch2xla.Error, match="Upgrade"):
        Settings.from_plain({"version": FORMAT_VERSION + 1})


@torch.no_grad()
def test_a_wrapper_pickled_by_the_first_release_opens():
    fast = pickle.loads((FIXTURES / "wrapper-format-1.pickle").read_bytes())
    assert wrap(fast, fullgraph=True, strict=True, device=jax.devices("cpu")[0]) is fast
    with on_xla():
        assert_close(fast(torch.tensor([1.0, 2.0])), torch.tensor([5.5, 0.0]))


@torch.no_grad()
def test_twenty_models_of_one_class_all_compile(x):
    wrappers = [wrap(Broken(4, 4)) for _ in range(20)]
    for fast in wrappers:
        with on_xla() as grown:
            assert_close(fast(x), unwrap(fast)(x))
        assert grown.xla_calls == 2


def test_first_calls_from_eight_threads_compile_once():
    model = Net()
    fast, inputs = wrap(model, cache_dir=False), torch.randn(32, 2, 4).unbind()
    inputs = [x.clone() for x in inputs]
    with on_xla() as grown, ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(fast, inputs))
    assert_close(outputs, [model(x) for x in inputs])
    assert (grown.xla_compiles, grown.xla_calls) == (1, 32)


@pytest.mark.parametrize("make", [Net, lambda: Broken(4, 4)])
def test_a_dropped_wrapper_frees_its_weights_and_programs(make, x):
    def programs():
        gc.collect()
        return sum(type(value) is Program for value in gc.get_objects())

    before, fast = programs(), wrap(make())
    fast(x).sum().backward()
    weight = weakref.ref(fast.weight)
    assert programs() > before
    del fast
    assert programs() <= before and weight() is None


@pytest.mark.slow
def test_transformers_is_not_needed():
    code = "import sys, torch, torch2xla; torch2xla.wrap(torch.nn.ReLU()); "
    subprocess.run(
        [sys.executable, "-c", code + "assert 'transformers' not in sys.modules"], check=True
    )


def test_distributions_keep_their_checks_for_eager_code(monkeypatch):
    def log_prob(mean, x):
        return torch.distributions.Normal(mean, mean.exp()).log_prob(x)

    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()  # as in a new process
    fast, args = torch2xla.wrap(log_prob, fullgraph=True), torch.randn(2, 3).unbind()
    with on_xla():
        fast(*args)
    with on_xla(), torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(fast(*args), log_prob(*args))
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)
    with on_xla():
        torch.compile(log_prob, backend="xla_jax", fullgraph=True)(*args)
