"""Without strict=True, what fails to compile runs in PyTorch, with one warning."""

import jax
import pytest
import torch
from jax.extend.core import Primitive
from torch.testing import assert_close

import torch2xla
from tests.helpers import compile_strict, counted
from torch2xla import FallbackWarning
from torch2xla.capture import aot
from torch2xla.converters import TABLE

unlowerable = Primitive("unlowerable")
unlowerable.def_abstract_eval(lambda x: x)

FAILURES = {
    "converter": lambda ctx, x: 1 / 0,
    "shape": lambda ctx, x: x[1:],
    "compiler": lambda ctx, x: unlowerable.bind(x),
}


def model(x, state):
    state.add_(1)
    return (x @ x.t()).tanh() @ x


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("failure", FAILURES)
def test_only_the_op_that_fails_runs_in_torch(failure, dynamic, monkeypatch):
    monkeypatch.setattr(TABLE, "custom", {})
    torch2xla.register_converter(torch.ops.aten.tanh.default)(FAILURES[failure])
    run, x, state = torch2xla.wrap(model, dynamic=dynamic), torch.randn(3, 4), torch.zeros(2)
    with pytest.warns(FallbackWarning) as caught, counted() as grown:
        for _ in range(3):
            assert_close(run(x, state), model(x, torch.zeros(2)))
    (message,) = [str(w.message) for w in caught if w.category is FallbackWarning]
    assert "aten.tanh" in message and "return (x @ x.t()).tanh() @ x" in message
    assert (grown.xla_calls, grown.fallback_ops) == (6, {"aten.tanh.default": 3})
    assert state.tolist() == [3, 3]
    with pytest.raises(torch2xla.Error):
        compile_strict(model)(x, state)


def test_a_graph_that_torch_cannot_trace_runs_in_torch(monkeypatch):
    monkeypatch.setattr(aot, "to_aten", lambda *args: 1 / 0)
    x = torch.randn(3, 4)
    with (
        pytest.warns(FallbackWarning, match="(?s)ZeroDivisionError.*state.add_"),
        counted() as grown,
    ):
        assert_close(torch2xla.wrap(model)(x, torch.zeros(2)), model(x, torch.zeros(2)))
    assert grown.torch_calls == 1
    with pytest.raises(torch2xla.Error, match="ZeroDivisionError"):
        compile_strict(model)(x, torch.zeros(2))


@pytest.mark.parametrize(
    "options",
    [
        {"cache_dir": "a\0b"},
        {"cache_dir": "~no-such-user/cache"},
        {"cache_dir": b"bytes"},
        {"mesh": jax.sharding.AbstractMesh((2,), ("data",))},
        {"xla_options": {1: 2}},
        {"xla_options": {"xla_cpu_enable_fast_math": None}},
        {"device": torch.device("cpu")},
        {"new_shapes": ["auto"]},
        *({"buckets": bad} for bad in ([], [0], [8, -1], [8.0], [True], "16", 16)),
    ],
)
def test_a_bad_value_names_its_option(options):
    with pytest.raises(torch2xla.Error, match=f"The option {next(iter(options))} cannot be"):
        torch2xla.wrap(model, **options)
