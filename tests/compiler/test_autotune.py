"""mode="max-autotune". A stand-in for the clock decides which form wins."""

import copy
import logging

import pytest
import torch
from torch import nn

import torch2xla
from tests.helpers import on_xla
from torch2xla.compiler import tuning
from torch2xla.converters.spatial import convolution_products


@pytest.fixture
def xla_alone_wins(monkeypatch):
    def turn(trial, program):
        trial(program)
        return 2.0 if "torch2xla_convolution" in program.executable.lower().as_text() else 1.0

    monkeypatch.setattr(tuning, "_turn", turn)
    monkeypatch.setattr(tuning, "ROUNDS", 1)


def model_and_input():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout()), torch.randn(
        2, 3, 6, 6
    )


@torch.no_grad()
def test_the_winner_is_kept_and_trials_leave_no_trace(xla_alone_wins, tmp_path, caplog):
    model, x = model_and_input()

    def outcome(**options):
        torch.compiler.reset()
        torch.manual_seed(1)
        twin = copy.deepcopy(model)
        with on_xla() as grown:
            fast = torch.compile(
                twin, backend="xla_jax", options={"cache_dir": tmp_path, **options}
            )
            return (fast(x), twin.state_dict(), torch.rand(3)), grown

    with caplog.at_level(logging.INFO, tuning.__name__):
        tuned, grown = outcome(mode="max-autotune")
    assert "{'kernels': None} takes 0.50" in caplog.text
    assert grown.xla_compiles == 3
    torch.testing.assert_close(tuned, outcome()[0])
    again, grown = outcome(mode="max-autotune")
    assert (grown.xla_compiles, grown.cache_hits, grown.xla_calls) == (0, 1, 1)
    torch.testing.assert_close(again, tuned, atol=0, rtol=0)


@torch.no_grad()
def test_a_quicker_form_that_disagrees_loses(xla_alone_wins, monkeypatch, caplog):
    right = convolution_products.correlate
    monkeypatch.setattr(convolution_products, "correlate", lambda *args: right(*args) * 1.01)
    model, x = model_and_input()
    with on_xla(), caplog.at_level(logging.INFO, tuning.__name__):
        actual = torch2xla.wrap(model.eval(), mode="max-autotune", cache_dir=False)(x)
    torch.testing.assert_close(actual, model(x))
    assert "gives other results" in caplog.text


def test_changing_sizes_a_bad_index_and_warm_up():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8)).requires_grad_(False)
    fast = torch2xla.wrap(
        model, mode="max-autotune-no-cudagraphs", cache_dir=False, buckets=[8, 16, 32], dynamic=True
    )
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 2, 9]))
    with on_xla():
        for length in (5, 30, 12):
            ids = torch.randint(9, (length,))
            torch.testing.assert_close(fast(ids), model(ids))
            torch2xla.warm_up(fast)


def test_it_cannot_run_in_the_background():
    with pytest.raises(torch2xla.Error, match="idle processor"):
        torch2xla.wrap(nn.ReLU(), mode="max-autotune", background=True)
