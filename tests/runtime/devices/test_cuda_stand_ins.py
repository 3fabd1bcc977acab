"""Behaviour that only XLA's CUDA client has, acted out on the CPU. tests/gpu has the real thing."""

import copy
import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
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
from torch2xla._compat import _jax, _torch
from torch2xla.compiler import building
from torch2xla.compiler.lowering.walker import Walker
from torch2xla.compiler.targets import discovery, placement
from torch2xla.converters import Target
from torch2xla.graph.facts import note
from torch2xla.graph.spec import TensorSpec
from torch2xla.runtime import memory, segment
from torch2xla.runtime.crossing.shared import SharedCrossing
from torch2xla.runtime.devices import streams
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


@pytest.fixture
def crossings_for_cuda(monkeypatch):
    """Each crossing decides as it would for a card, and then works on the CPU."""
    init, asserted = SharedCrossing.__init__, []

    def as_on_cuda(crossing, executable, signature, copied):
        init(crossing, executable, signature, copied)
        card, on_card = object.__new__(SharedCrossing), copy.copy(signature)
        vars(on_card)["device"] = torch.device("cuda", 0)
        init(card, executable, on_card, copied)
        crossing.lock, crossing._asserts_on_device = card.lock, card._asserts_on_device

    monkeypatch.delenv("CUDA_LAUNCH_BLOCKING", raising=False)
    monkeypatch.setattr(SharedCrossing, "__init__", as_on_cuda)
    monkeypatch.setattr(_torch, "assert_on_device", lambda ok, _: asserted.append(bool(ok)))
    return asserted


@pytest.mark.parametrize("solve", [torch.linalg.cholesky, torch.linalg.inv])
def test_a_failed_factorisation_can_be_caught(solve, crossings_for_cuda):
    run, rows = compile_strict(lambda x, rows: solve(x[rows])), torch.arange(2)
    with on_xla():
        with pytest.raises(torch.linalg.LinAlgError):
            run(torch.zeros(2, 2), rows)
        assert_close(run(torch.eye(2), rows), torch.eye(2))
    assert not crossings_for_cuda


def test_a_bad_index_is_still_left_to_the_card(crossings_for_cuda):
    with on_xla():
        compile_strict(lambda x, i: x[i] + x.gather(0, i))(torch.ones(2), torch.tensor([2]))
    assert crossings_for_cuda == [False]


def test_a_result_is_exported_before_another_thread_launches(crossings_for_cuda, monkeypatch):
    run, x = compile_strict(torch.sin), torch.ones(3)
    export, got_in = SharedCrossing.results, []

    def results(crossing, outputs):
        with ThreadPoolExecutor(1) as other:
            got_in.append(other.submit(crossing.lock.acquire, blocking=False).result())
        return export(crossing, outputs)

    monkeypatch.setattr(SharedCrossing, "results", results)
    with on_xla():
        assert_close(run(x), x.sin())
    assert got_in == [False]


@pytest.mark.parametrize("op", [aten.floor_divide.default, aten.remainder.Tensor, aten.fmod.Tensor])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_only_the_cpu_refuses_an_integer_division_by_zero(op, device):
    graph, spec = torch.fx.Graph(), TensorSpec((2,), (1,), torch.int32, torch.device(device))
    graph.output((graph.call_function(op, (graph.placeholder("a"), graph.placeholder("b"))),))
    for node in graph.nodes:
        note(node, spec=spec)
    walker = Walker(Target("cuda"))
    [result] = walker.run(graph, [jax.numpy.array(x, np.int32) for x in ([7, 7], [0, 6])])
    assert result[1] == 1 and bool(walker.checks) == (device == "cpu")


@pytest.mark.parametrize("fn", [torch.sin, torch.linalg.eigvalsh])  # one has a custom call
def test_deterministic_algorithms_reach_xla_and_the_cache(fn, monkeypatch):
    flags, compile_lowered = [], jax.stages.Lowered.compile

    def spy(lowered, options):
        flags.append(options.get("xla_gpu_deterministic_ops", False))
        return compile_lowered(lowered, options)

    def as_for_a_card(home, where):
        card = placement.target_for(home, mock.MagicMock(platform="cuda", target=Target("cuda")))
        return replace(placement.target_for(home, where), is_deterministic=card.is_deterministic)

    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    monkeypatch.setattr(segment, "target_for", as_for_a_card)
    run, x = compile_strict(fn, cache_dir=True), torch.eye(2)
    try:
        for is_asked in (False, True, False):
            torch.use_deterministic_algorithms(is_asked)
            with on_xla():
                assert_close(run(x), fn(x))
    finally:
        torch.use_deterministic_algorithms(False)
    assert flags == [False, True]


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
