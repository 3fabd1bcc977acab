"""The library is built once for a cache folder, and is not needed for right answers."""

import os
import shlex
import subprocess
import sys
import threading
import warnings

import pytest
import torch

import torch2xla
from tests.helpers import on_xla
from torch2xla.compiler import executable
from torch2xla.compiler.cache import library

PROGRAM = """
import sys, warnings, torch, torch2xla
from torch2xla.compiler import executable

lowered, lower = [], executable._lower
executable._lower = lambda *args: lowered.append(lower(*args)) or lowered[-1]
torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU()), torch.randn(8, 16)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    y = torch2xla.wrap(model, strict=True)(x)
    y.sum().backward()
torch.testing.assert_close(y, model(x))
assert torch2xla.stats().xla_calls == 2
print(len(lowered), any("torch2xla_" in program[0][0].as_text() for program in lowered))
print(*(w.message for w in caught if "torch2xla" in str(w.message)), sep="|")
"""


def start(compiler, *command):
    command, environment = command or ("-c", PROGRAM), {**os.environ, "CXX": compiler}
    return subprocess.Popen(
        [sys.executable, *command], env=environment, stdout=subprocess.PIPE, text=True
    )


def output(process, status=0):
    text = process.communicate()[0]
    assert process.returncode == status
    return text


@pytest.mark.slow
def test_processes_build_once_and_a_later_one_needs_no_compiler_and_lowers_nothing(tmp_path):
    log = tmp_path / "a log"
    script = f'echo >> {shlex.quote(str(log))}; sleep 2; exec {os.environ["CXX"]} "$@"'
    both = [start(shlex.join(["sh", "-c", script, "sh"])) for _ in range(2)]
    assert "2 True" in [output(process).splitlines()[0] for process in both]
    assert log.read_text() == "\n"
    assert output(start("no-such-compiler")) == "0 False\n\n"


@pytest.mark.slow
def test_without_a_compiler_there_is_one_warning_and_a_later_one_is_used():
    counts, warning = output(start("no-such-compiler")).split("\n", 1)
    assert counts == "2 False" and "|" not in warning
    assert "no C++ compiler named no-such-compiler" in warning and "Install g++" in warning
    assert output(start(os.environ["CXX"])) == "2 True\n\n"


@pytest.mark.slow
def test_a_process_that_is_forked_during_the_build_has_its_own():
    program = """
import os, signal, torch, torch2xla
fast = torch2xla.wrap(torch.nn.Linear(16, 16), cache_dir=False)
torch2xla.compiler.cache.library.start(torch2xla.options.Options(cache_dir=False))
if not os.fork():
    signal.alarm(120)
    fast(torch.ones(8, 16))
    print(torch2xla.stats().xla_calls, flush=True)
    os._exit(0)
os.wait()
"""
    slow = shlex.join(["sh", "-c", f'sleep 1; exec {os.environ["CXX"]} "$@"', "sh"])
    assert output(start(slow, "-c", program)) == "1\n"


@pytest.mark.slow
def test_doctor_says_why_the_build_failed():
    compiler = "sh -c 'echo error: too old >&2; exit 1'"
    report = output(start(compiler, "-m", "torch2xla", "doctor"), status=1)
    assert "sh failed: error: too old" in report and "Fix: Install g++" in report


@pytest.fixture
def new_process(monkeypatch):
    def restart(compiler):
        torch.compiler.reset()
        monkeypatch.setenv("CXX", compiler)
        monkeypatch.setattr(library, "_code", None)
        monkeypatch.setattr(library, "_given_up", threading.Event())

    return restart


def test_only_the_first_use_of_a_cache_folder_needs_a_compiler(
    new_process, kernel_calls, monkeypatch
):
    model, x, compiler = torch.nn.Linear(16, 16), torch.randn(8, 16), os.environ["CXX"]

    def run(compiler):
        new_process(compiler)
        with warnings.catch_warnings(record=True, action="always") as caught, on_xla() as grown:
            torch.testing.assert_close(y := torch2xla.wrap(model)(x), model(x))
            y.sum().backward()
        return grown.xla_compiles, sum("CPU kernels" in str(w.message) for w in caught)

    assert run("no-such-compiler") == (2, 1) and not kernel_calls
    assert run(compiler) == (2, 0) and kernel_calls
    monkeypatch.setattr(executable, "_lower", lambda *_: pytest.fail("it was lowered again"))
    assert run("no-such-compiler") == (0, 0)
