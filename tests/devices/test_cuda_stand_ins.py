"""Behaviour that only XLA's CUDA client has, acted out on the CPU. tests/gpu has the real thing."""

import ctypes
import os
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from jaxlib import xla_client
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import torch2xla
from tests.helpers import compile_strict, on_xla
from tests.training.loops import Twins, batches, mlp
from torch2xla._compat import _jax
from torch2xla.runtime import building, memory
from torch2xla.runtime.crossing.shared import SharedCrossing
from torch2xla.runtime.devices import discovery, streams
from torch2xla.training import rehearsal

aten = torch.ops.aten


def test_state_that_xla_writes_in_torchs_memory_keeps_its_owner(monkeypatch):
    compile_function = building.compile_function

    def compile_donating(*args):
        made = compile_function(*args)

        def run(state, *others):
            """The result is the donated buffer itself, which owns nothing."""
            address = state.unsafe_buffer_pointer()
            new, *results = made.compiled(state + 0, *others)
            ctypes.memmove(address, np.asarray(new).ctypes.data, new.nbytes)
            return [memory.alias(cache), *results]

        run.memory_analysis = made.compiled.memory_analysis
        return replace(made, compiled=run)

    monkeypatch.setattr(building, "compile_function", compile_donating)
    cache, step = torch.zeros(4096), compile_strict(lambda cache: cache.add_(1).sum())
    owner = torch.multiprocessing.reductions.StorageWeakRef(cache.untyped_storage())
    with on_xla():
        for count in range(1, 5):
            assert step(cache) == count * 4096
            assert not owner.expired() and cache._version >= count
    assert_close(cache, torch.full((4096,), 4.0))


def attention_backward(grad, q, out, sums, seed):
    mask = [True, True, True, False]
    op = aten._scaled_dot_product_efficient_attention_backward
    return op(grad, q, q, q, None, out, sums, seed, seed, 0.5, mask)[0]


@pytest.mark.parametrize("new_shapes", ["auto", "torch"])
def test_a_backward_that_redraws_our_dropout_mask_never_runs_in_torch(new_shapes):
    """PyTorch has no such kernel for the CPU, so a call that left XLA would raise."""
    options = {"new_shapes": new_shapes, "cache_dir": False}
    run = torch.compile(attention_backward, backend="xla_jax", dynamic=True, options=options)
    with on_xla() as grown:
        for length in (5, 7, 6):
            x = torch.randn(2, 3, length, 8)
            args = x, x.sin(), x.cos(), torch.zeros(2, 3, 32), torch.tensor(7)
            first = run(*args)
            assert first.shape == x.shape and torch.equal(run(*args), first)
    assert grown.xla_calls == 6


def test_a_launch_that_fails_at_export_reports_the_lost_state(monkeypatch):
    cache, step = torch.zeros(4096), compile_strict(lambda cache: cache.add_(1).sum())
    init = SharedCrossing.__init__

    def as_on_cuda(crossing, *args):
        init(crossing, *args)
        crossing._waits = False

    monkeypatch.setattr(SharedCrossing, "__init__", as_on_cuda)
    with on_xla():
        assert [step(cache) / 4096 for _ in range(4)] == [1, 2, 3, 4]

    def fail(array, device):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(memory, "to_tensor", fail)
    with pytest.raises(torch2xla.Error, match="lost their values"):
        step(cache)


def test_a_call_on_another_stream_waits_for_the_last_one(monkeypatch):
    first, second, card = mock.Mock(), mock.Mock(), torch.device("cuda", 0)
    monkeypatch.setattr(streams, "_last", {})
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock(side_effect=[first, first, second]))
    for _ in range(3):
        streams.follow_last_call(card)
    assert not first.wait_stream.called and second.wait_stream.mock_calls == [mock.call(first)]


@pytest.mark.parametrize("own", [{}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}])
def test_jax_starts_with_a_pool_that_grows_to_nearly_the_whole_card(own, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(own))
    with discovery.starting_jax():
        options = xla_client.generate_pjrt_gpu_plugin_options()
    assert not options["preallocate"] and options["memory_fraction"] == (0.5 if own else 0.95)
    assert os.environ == own


def test_to_jax_starts_jax_without_preallocation(monkeypatch):
    seen = []
    monkeypatch.delenv(discovery.PREALLOCATE, raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: not seen)
    monkeypatch.setattr(_jax, "has_started", lambda: bool(seen))
    monkeypatch.setattr(jax, "devices", lambda: seen.append(os.environ.get(discovery.PREALLOCATE)))
    torch2xla.to_jax(torch.nn.Tanh(), (torch.ones(2),))
    assert seen == ["false"] and discovery.PREALLOCATE not in os.environ


def test_a_fused_optimizers_counters_are_read_together(monkeypatch):
    monkeypatch.setattr(rehearsal, "_is_here", lambda counter: False)
    twins = Twins(mlp(), lambda model: torch.optim.AdamW(model.parameters(), fused=True))
    twins.run(batches(2))
    for optimizer in twins.optimizers:  # which bumps no version
        next(iter(optimizer.state.values()))["step"].data.fill_(40)
    twins.run(batches(2))

    optimizer, reads = twins.optimizers[0], []
    counters = {state["step"].data_ptr() for state in optimizer.state.values()}

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.Tensor.__float__, torch.Tensor.item, torch.Tensor.to):
                reads.append(args[0].data_ptr())
            return function(*args, **kwargs or {})

    with Reads():
        updates = rehearsal.rehearse(optimizer, set(map(id, optimizer.state)))
    assert len(updates) == 2 and reads and counters.isdisjoint(reads)


def test_advice_follows_torchs_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert "torch2xla[cuda12]" in discovery.install_advice("cuda")
