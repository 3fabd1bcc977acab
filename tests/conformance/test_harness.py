"""The parts of the sweep that decide what runs, and what counts."""

import random
from operator import itemgetter
from types import SimpleNamespace

import pytest
import torch

from tests.conformance import cases, expected, sizes
from tests.conformance.log import Log, source_digest
from tests.conformance.results import problem
from tests.conformance.samples import Sample
from tests.conformance.summary import summary


def test_a_second_size_stays_in_its_bucket():
    found = [sizes.neighbours(n) for n in (2, 8, 9, 16, 17, 20)]
    assert found == [[3], [7], [10], [15], [18], [19, 21]]


def test_every_dimension_of_the_chosen_length_changes():
    sample = Sample(torch.add, (torch.ones(2, 4, 2), torch.tensor([1.0, 2.0])), {})
    variation = sizes.variations(sample, random.Random(0), varied={1})[0]
    longer = sizes.resized(sample, variation, 3)
    assert [t.shape for t in longer.args] == [(3, 4, 3), (3,)]
    assert longer.symbolic_dims == ((0, 2), (0,))
    assert (longer.args[1].diff() > 0).all()


def test_only_the_op_can_refuse_a_sample(monkeypatch):
    entry = SimpleNamespace(name="add", device="cpu")
    assert cases.eager(entry, Sample(torch.add, (torch.ones(2), torch.ones(3)), {}), "bool") is None
    monkeypatch.setattr(cases, "observe", lambda *args: {}["a fault in the harness"])
    with pytest.raises(KeyError):
        cases.eager(entry, Sample(torch.add, (torch.ones(2), 1), {}), "bool")


def test_records_of_other_source_do_not_count(tmp_path):
    code = tmp_path / "check.py"
    code.write_text("first")
    log = Log(tmp_path, source_digest([code]))
    log.append("writer", [{"entry": "sin"}])
    assert list(log.latest(itemgetter("entry"))) == ["sin"]
    code.write_text("second")
    assert Log(tmp_path, source_digest([code])).latest(itemgetter("entry")) == {}


def test_the_summary_counts_what_did_not_run():
    record = {"entry": "eye", "check": "symbolic", "status": "no second size", "samples": 0}
    text = summary([record], {"eye": ["symbolic"], "sin": ["symbolic"], "sparse_only": []})
    assert "| op_db | symbolic | 2 | 0 (0.0%) | 0 | 0 | 1 | 0 | 1 | 0 |" in text
    assert "1 (`sparse_only`)" in text


def test_what_excuses_a_symbolic_failure(monkeypatch):
    def record(status, stock):
        failure = {"status": status, "detail": "", "fallback": status, "fallback_detail": ""}
        return {"entry": "sin", "check": "symbolic", "stock": stock, **failure}

    assert problem(record("error", stock="error")) is None
    assert problem(record("wrong", stock="error"))
    fell_back = record("error", stock="pass") | {"fallback": "pass"}
    assert problem(fell_back)
    monkeypatch.setitem(expected.FAILURES, "An excuse.", "sin@float32")
    assert problem(fell_back) is None
