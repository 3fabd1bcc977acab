"""A warm start runs no pass, and what it takes from the cache fits the call."""

import copy
from collections import Counter

import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import counted, on_xla
from torch2xla.compiler.cache import outlines
from torch2xla.converters import TABLE
from torch2xla.runtime import compiled_graph
from torch2xla.runtime.sizes import padding
from torch2xla.training import fused


@pytest.fixture
def passes(monkeypatch):
    """Counts the passes that run."""
    counts = Counter()
    monkeypatch.setattr(outlines, "MIN_NODES", 0)

    def count(module, name):
        run = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: counts.update([name]) or run(*args))

    count(compiled_graph, "partition")
    count(padding, "prepare_padded")
    count(fused, "assemble")
    return counts


def centred(x):
    return (x - x.mean(0)).softmax(0)


def call(folder, passes, fn, *batches):
    """As a new process would."""
    torch.compiler.reset()
    passes.clear()
    fast = torch2xla.wrap(fn, dynamic=True, cache_dir=folder)
    with counted() as grown:
        for x in batches:
            assert_close(fast(x), fn(x))
    assert grown.xla_calls >= len(batches) and not grown.torch_calls
    return grown.xla_compiles


def test_only_a_missing_bucket_runs_the_passes_again(tmp_path, passes):
    small, large = torch.randn(5, 3), torch.randn(100, 3)
    assert call(tmp_path, passes, centred, small) == 1
    assert passes == {"partition": 1, "prepare_padded": 1}
    assert call(tmp_path, passes, centred, small, torch.randn(7, 3)) == 0 and not passes
    assert call(tmp_path, passes, centred, small, large) == 1
    assert passes == {"partition": 1, "prepare_padded": 1}
    assert call(tmp_path, passes, centred, small, large) == 0 and not passes
    # Another first size may be planned otherwise, and still finds its program.
    assert call(tmp_path, passes, centred, torch.randn(6, 3)) == 0 and passes


def test_a_fallback_is_still_reported_and_refused(tmp_path, passes):
    def fn(x):
        return torch.linalg.ldl_factor(x @ x.T)[0] + 1

    x = torch.randn(4, 4)
    for is_warm in (False, True):
        with pytest.warns(torch2xla.FallbackWarning, match=r"(?s)ldl_factor.*x @ x.T"):
            call(tmp_path, passes, fn, x)
        assert bool(passes) != is_warm
    with pytest.raises(torch2xla.Error, match="ldl_factor"):
        torch2xla.wrap(fn, dynamic=True, cache_dir=tmp_path, strict=True)(x)


def test_a_converter_of_the_users_replaces_a_stored_fallback(tmp_path, passes, monkeypatch):
    def fn(x):
        return torch.linalg.ldl_factor_ex(x)[0] + 1

    with pytest.warns(torch2xla.FallbackWarning):
        call(tmp_path, passes, fn, torch.eye(4))
    monkeypatch.setattr(TABLE, "custom", {})

    @torch2xla.register_converter(torch.ops.aten.linalg_ldl_factor_ex.default)
    def _(ctx, x, **kwargs):
        return x, jnp.arange(1, 5, dtype="int32"), jnp.int32(0)

    with on_xla():
        call(tmp_path, passes, fn, torch.eye(4))


def loss_fn(model, x):
    return model(x).square().sum()


def train(folder, passes, optimizer=lambda m: torch.optim.Adam(m.parameters()), **settings):
    torch.compiler.reset()
    passes.clear()
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(4, 3)
    twin = copy.deepcopy(model)
    step = torch2xla.train_step(model, optimizer(model), loss_fn, cache_dir=folder, **settings)
    count, theirs = settings.get("accumulate", 1), optimizer(twin)
    for _ in range(2):
        twin.zero_grad()
        for _ in range(count):
            with on_xla():
                step(x)
            (loss_fn(twin, x) / count).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), settings.get("max_grad_norm", torch.inf))
        theirs.step()
    assert_close(model.state_dict(), twin.state_dict())
    return passes["assemble"]


def test_a_step_is_assembled_once_for_each_recipe(tmp_path, passes):
    def sgd(part):
        return lambda model: torch.optim.SGD(model[part].parameters(), 0.1)

    recipes = [
        {},
        {"optimizer": sgd(0)},
        {"optimizer": sgd(1)},
        {"optimizer": sgd(slice(2)), "max_grad_norm": 0.1},
        {"optimizer": sgd(slice(2)), "max_grad_norm": 0.2},
        {"accumulate": 2},
        {"accumulate": 3},
    ]
    assert all(train(tmp_path, passes, **recipe) for recipe in recipes)
    for recipe in recipes:
        train(tmp_path, passes, **recipe)
        assert not passes
