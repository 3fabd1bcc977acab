"""A seeded slice of the conformance run, and the harness's own judgement."""

import random

import jax.numpy as jnp
import pytest
import torch

import torch2xla
from tests.conformance import allowances, expected
from tests.conformance.check import check_entry
from tests.conformance.results import problem
from tests.conformance.samples import entries
from torch2xla.converters import TABLE

recorded_torch = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="the table of failures describes torch 2.14"
)


@pytest.fixture
def one_thread():
    """As in the whole run. With more, eager's writes to a repeated index race, as in max_unpool."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@recorded_torch
@pytest.mark.parametrize("position", range(12))
def test_a_seeded_entry(position, one_thread):
    chooser = random.Random(position)
    entry = chooser.choice([entry for entry in entries().values() if len(entry.checks()) > 2])
    records = check_entry(entry, chooser.sample(entry.checks(), 2))
    assert [(r["entry"], r["check"], problem(r)) for r in records if problem(r)] == []


def test_a_wrong_value_fails_even_if_it_is_listed(monkeypatch):
    monkeypatch.setattr(TABLE, "custom", {})
    monkeypatch.setitem(expected.FAILURES, "An excuse.", "sin")
    torch2xla.register_converter(torch.ops.aten.sin.default)(lambda ctx, x: jnp.sin(x) + 1e-3)
    (record,) = check_entry(entries()["sin"], ["float32"])
    assert record["status"] == "wrong" and problem(record)


def test_an_unexpected_pass_fails(monkeypatch):
    (record,) = check_entry(entries()["cos"], ["int32"])
    assert problem(record) is None
    monkeypatch.setitem(expected.FAILURES, "An excuse.", "cos@int32")
    assert "listed as a failure" in problem(record)


@recorded_torch
def test_the_tables_name_real_entries():
    listed = " ".join([*expected.FAILURES.values(), *allowances.TOLERANCES.values()]).split()
    names = {pattern.partition("@")[0] for pattern in listed if "*" not in pattern}
    assert (names | set(allowances.CANONICAL) | allowances.UNINITIALISED) <= set(entries())
