"""A long wait is shown to a person, kept out of logs, and counted."""

import io
import sys
import time

import pytest
import torch

import torch2xla
from tests.helpers import on_xla
from torch2xla._support import waiting
from torch2xla.converters import TABLE


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def slow_sine(monkeypatch):
    monkeypatch.setattr(TABLE, "custom", {})
    monkeypatch.setenv("TERM", "xterm")
    torch2xla.register_converter(torch.ops.aten.sin.default)(lambda ctx, x: time.sleep(0.5) or x)
    return torch2xla.wrap(lambda x: x.sin())


@pytest.mark.parametrize(
    ("kind", "patience", "is_shown"),
    [
        (Terminal, 0.1, True),
        (Notebook, 0.1, True),
        (io.StringIO, 0.1, False),
        (Terminal, 99, False),
    ],
)
def test_where_a_wait_is_shown(kind, patience, is_shown, slow_sine, monkeypatch):
    monkeypatch.setattr(waiting, "SILENT_SECONDS", patience)
    monkeypatch.setattr(sys, "stderr", stream := kind())
    with on_xla():
        slow_sine(torch.ones(3))
    text = stream.getvalue()
    if is_shown:
        assert "[torch2xla: compiling 3 ops of test_waiting.py" in text
        assert text.endswith(waiting._form().format("")) and "\n" not in text
    else:
        assert text == ""


def test_each_second_of_waiting_counts_once(slow_sine):
    before, start = torch2xla.stats().compile_seconds, time.perf_counter()
    slow_sine(torch.ones(3))
    elapsed, after = time.perf_counter() - start, torch2xla.stats().compile_seconds
    assert 0.5 <= after - before <= elapsed
    with on_xla():
        slow_sine(torch.ones(3))
    assert torch2xla.stats().compile_seconds == after
