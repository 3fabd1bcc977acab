"""A weight that is copied, to a device or into a snapshot, is copied again when it changes."""

import copy

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import on_xla

PLACES = {
    "device": lambda: {"device": jax.devices("cpu")[1]},
    "mesh": lambda: {"mesh": jax.make_mesh((8,), ("data",))},
    "freeze": lambda: {"freeze": True},
}


def fused_step(model):
    with torch.enable_grad():
        model(torch.ones(8, 256)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.25, fused=True).step()


EDITS = {
    "fused optimizer": fused_step,
    "data": lambda model: model.weight.data[3].neg_(),
    "numpy": lambda model: model.weight.detach().numpy().__imul__(2),
}


@pytest.mark.parametrize("place", ["device", "mesh"])
@pytest.mark.parametrize("is_lent", [False, True])
@torch.no_grad()
def test_an_edit_that_bumps_no_version_is_seen(place, is_lent, traffic, tmp_path):
    model, x = nn.Linear(256, 128), torch.randn(8, 256)
    if is_lent:
        save_file(model.state_dict(), tmp_path / "weights")
        model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    fast = torch2xla.wrap(model, **PLACES[place]())
    with on_xla():
        for edit in EDITS.values():
            fast(x)
            edit(model)
            assert_close(fast(x), model(x), atol=1e-4, rtol=1e-5)
        traffic.clear()
        fast(x)
    assert traffic.sent == [x.nbytes]


@torch.no_grad()
def test_an_edit_through_an_earlier_numpy_array_is_seen(remote):
    model, x = nn.Linear(4, 4), torch.ones(4)
    array, fast = model.weight.detach().numpy(), torch2xla.wrap(model, device=remote)
    with on_xla():
        for _ in range(2):
            fast(x)
            array += np.float32(1)
            assert_close(fast(x), model(x))


@pytest.mark.parametrize("place", PLACES)
@torch.no_grad()
def test_running_statistics_that_eager_updates_are_seen(place):
    model, x = nn.BatchNorm1d(3).eval(), torch.randn(8, 3)
    fast = torch2xla.wrap(model, **PLACES[place]())
    with on_xla():
        for _ in range(3):
            assert_close(fast(x), model(x))
            model.train()(x * 2 + 1)
            model.eval()


@pytest.mark.parametrize("place", ["device", "mesh"])
def test_a_fused_step_between_compiled_ones_is_kept(place):
    def outcome(model, make_step):
        optimizer = torch.optim.SGD(model.parameters(), 0.25, fused=True)

        def eager_step(x):
            model(x).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        step = make_step(model, optimizer) or eager_step
        for run in (step, eager_step, step):
            run(torch.ones(8, 2))
        return model.state_dict()

    def compiled(model, optimizer):
        return torch2xla.train_step(model, optimizer, lambda m, x: m(x).mean(), **PLACES[place]())

    model = nn.Linear(2, 1)
    with on_xla():
        assert_close(outcome(copy.deepcopy(model), compiled), outcome(model, lambda *_: None))


@pytest.mark.parametrize(
    "freeze",
    [
        lambda model: torch2xla.wrap(model, freeze=True),
        lambda model: torch.compile(
            torch2xla.unwrap(model), backend="xla_jax", options={"freeze": True}
        ),
    ],
)
@torch.no_grad()
def test_freezing_again_takes_a_new_snapshot(freeze):
    frozen = model = nn.Linear(2, 2)
    with on_xla():
        for _ in range(3):
            frozen = freeze(frozen)
            assert_close(frozen(torch.ones(2)), model(torch.ones(2)))
            model.load_state_dict(nn.Linear(2, 2).state_dict())


@pytest.mark.parametrize("place", ["device", "mesh"])
def test_strict_holds_beside_a_device(place):
    run = torch2xla.wrap(lambda a, b: a.add_(1) + b, strict=True, **PLACES[place]())
    with on_xla():
        run(torch.zeros(8), torch.zeros(8))
    shared = torch.arange(9.0)
    with pytest.raises(torch2xla.Error, match="overlaps"):
        run(shared[:8], shared[1:])
