"""Behaviour that only XLA's CUDA client has, acted out on the CPU. tests/gpu has the real thing."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.helpers import compile_strict, on_xla
from torch2xla.runtime import building, memory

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
