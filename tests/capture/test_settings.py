"""Exact wide dtypes and seeded draws, whatever the user's JAX settings, which stay as they are."""

import os
from contextlib import contextmanager

import jax
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.helpers import compile_strict, on_xla


def wide(ints, doubles):
    return ints * 3 + 1, ints.argmax(), (doubles + 1e-12).cumsum(0), ints.double() / 7


def wide_inputs():
    return torch.tensor([2**53 + 1, -(2**40), 5]), torch.tensor([1.0, 1e-200], dtype=torch.float64)


def test_int64_and_float64_are_exact_while_jax_stays_in_32_bits():
    with on_xla():
        assert_close(compile_strict(wide)(*wide_inputs()), wide(*wide_inputs()), rtol=4e-16, atol=0)
    assert jax.numpy.arange(3).dtype == "int32"


def test_no_setting_of_jax_dynamo_or_the_environment_changes():
    def settings():
        configs = torch._dynamo.config, torch._functorch.config, torch.compiler.config
        # Dynamo sets this one by itself, under any backend.
        environment = {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"}
        return dict(jax.config.values), environment, [c.get_config_copy() for c in configs]

    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    torch.compile(model, backend="aot_eager")(torch.ones(3))
    before, inductor_folder = settings(), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    with on_xla():
        compile_strict(model, cache_dir=None)(torch.ones(3)).sum().backward()
    assert settings() == before
    assert os.environ.get("TORCHINDUCTOR_CACHE_DIR") == inductor_folder


@contextmanager
def under_a_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        yield


HOSTILE = {
    "x64": lambda: jax.enable_x64(True),
    "precision": lambda: jax.default_matmul_precision("bfloat16"),
    "device": lambda: jax.default_device(jax.devices("cpu")[3]),
    "no_jit": jax.disable_jit,
    "rank": lambda: jax.numpy_rank_promotion("raise"),
    "promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "transfers": lambda: jax.transfer_guard("disallow_explicit"),
    "nans": lambda: jax.debug_nans(True),
    "infs": lambda: jax.debug_infs(True),
    "prng": lambda: jax.default_prng_impl("rbg"),
    "leaks": jax.checking_leaks,
    "mesh": under_a_mesh,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_the_users_jax_settings_change_no_answer(name):
    def fn(x, ids, state, empty):
        state.add_(1)
        return (x @ x.t())[ids] + ids[0], x.log(), x / 0, torch.rand(2) < 2, empty + 1

    args = torch.randn(3, 3), torch.tensor([2, 0]), torch.zeros(4096), torch.zeros(0)
    compiled = compile_strict(fn)
    with HOSTILE[name](), on_xla():
        results = [compiled(*args) for _ in range(3)]
        with pytest.raises(IndexError):
            compiled(args[0], torch.tensor([3, 0]), *args[2:])
    assert args[2].eq(3).all()
    assert_close(results, [fn(*args)] * 3, equal_nan=True)


def test_random_ops_follow_the_seed_and_differ_from_call_to_call():
    compiled = compile_strict(lambda: torch.stack([torch.rand(64), torch.rand(64)]))

    def draws(seed):
        torch.manual_seed(seed)
        return torch.cat([compiled(), compiled()])

    with on_xla():
        first, again, other = draws(1), draws(1), draws(2)
    assert torch.equal(first, again)
    assert len(torch.cat([first, other]).unique(dim=0)) == 8


def test_a_saved_random_state_replays_and_other_graphs_draw_nothing():
    draw, plain = compile_strict(lambda: torch.randn(8)), compile_strict(lambda x: x + 1)
    state = torch.get_rng_state()
    with on_xla():
        plain(torch.ones(2))
        assert torch.equal(torch.get_rng_state(), state)
        first = draw()
        torch.set_rng_state(state)
        assert torch.equal(draw(), first)


def test_dropout_uses_one_mask_in_forward_and_backward():
    x = torch.ones(4000, requires_grad=True)
    with on_xla():
        y = compile_strict(lambda x: nn.functional.dropout(x, 0.25))(x)
        y.sum().backward()
    assert torch.equal(x.grad, y)
    assert y.eq(0).float().mean().item() == pytest.approx(0.25, abs=0.03)
