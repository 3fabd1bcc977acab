"""Ctrl-C and failed allocations leave the model usable, or say what was lost."""

import signal
from dataclasses import replace

import jax
import pytest
import torch

import torch2xla
from tests.helpers import compile_strict, on_xla
from tests.training.loops import Twins, adamw, assert_unchanged, batches, classify, mlp, snapshot
from torch2xla.capture import functional as tracing
from torch2xla.compiler import building, executable
from torch2xla.training import rehearsal

either_device = pytest.mark.parametrize("device", [0, 1])


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts its background jobs with Ctrl-C ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def twins_on(device, **settings):
    return Twins(mlp(), adamw, options={"device": jax.devices("cpu")[device]}, **settings)


def press_ctrl_c_in(monkeypatch, owner, name):
    original = getattr(owner, name)

    def interrupted(*args, **kwargs):
        signal.raise_signal(signal.SIGINT)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("place", [(tracing, "make_fx"), (executable, "_lower")])
def test_ctrl_c_in_a_compile(place, monkeypatch):
    twins = twins_on(0)
    before = snapshot(twins.models[0], twins.optimizers[0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        press_ctrl_c_in(patch, *place)
        twins.step(*batches(1)[0])
    assert_unchanged(twins.models[0], twins.optimizers[0], before)
    twins.run(batches(2))


@either_device
def test_ctrl_c_in_a_step_waits_until_the_step_is_whole(device, monkeypatch):
    twins, handler = twins_on(device), signal.getsignal(signal.SIGINT)
    twins.run(batches(3))
    for place in [(torch2xla._support.counters, "count"), (rehearsal.Update, "commit")]:
        [batch] = batches(1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            press_ctrl_c_in(patch, *place)
            twins.step(*batch)
        twins.eager(*batch)
        twins.run(batches(1))
    assert signal.getsignal(signal.SIGINT) is handler


def enormous(x):
    """Needs a petabyte, which no allocator grants."""
    return x.flatten()[:1].expand(2**24, 2**24).contiguous() + 1


def test_a_failed_allocation_in_a_call():
    model, x = mlp(), torch.randn(4, 32)
    fast = compile_strict(lambda x, is_big: enormous(model(x)) if is_big else model(x))
    with torch.no_grad():
        with pytest.raises(Exception, match=r"(?i)memory"):
            fast(x, True)
        with on_xla():
            torch.testing.assert_close(fast(x, False), model(x))


@either_device
def test_a_failed_allocation_in_a_step(device):
    def loss_fn(model, x, y, is_big=False):
        loss = classify(model, x, y)
        return loss, enormous(loss.detach()) if is_big else None

    twins = twins_on(device, loss_fn=loss_fn)
    twins.run(batches(4))
    model, optimizer = twins.models[0], twins.optimizers[0]
    before = snapshot(model, optimizer)
    with pytest.raises(Exception, match=r"(?i)memory"):
        twins.step(*batches(1)[0], is_big=True)
    assert_unchanged(model, optimizer, before)
    twins.run(batches(2))


@either_device
def test_a_failure_after_donation_says_what_was_lost(device, monkeypatch):
    is_failing, compile_function = False, building.compile_function

    def compile_fragile(*args, **kwargs):
        made = compile_function(*args, **kwargs)

        def run(*arrays):
            outputs = made.compiled(*arrays)
            if is_failing:
                raise RuntimeError("the device went away")
            return outputs

        run.memory_analysis = made.compiled.memory_analysis
        return replace(made, compiled=run)

    monkeypatch.setattr(building, "compile_function", compile_fragile)
    twins = twins_on(device)
    twins.run(batches(4))
    model, optimizer = twins.models[0], twins.optimizers[0]
    weights, state = snapshot(model, optimizer)
    twins.step(*batches(1)[0])
    is_failing = True
    with pytest.raises(torch2xla.Error, match=r"(?s)went away.* 3 tensors.*checkpoint"):
        twins.step(*batches(1)[0])
    is_failing = False
    model.load_state_dict(weights)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    twins.run(batches(2))
