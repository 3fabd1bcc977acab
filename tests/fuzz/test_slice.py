"""A seeded slice of the random programs, and the harness's own judgement."""

import subprocess
import sys

import jax.numpy as jnp
import torch

import torch2xla
from tests.conformance.log import ROOT
from tests.fuzz.check import check
from tests.fuzz.generate import generate
from tests.fuzz.program import Input, Program
from torch2xla.converters import TABLE

PROGRAMS = 8
COSINE = Program("def program(x0):\n    return [x0.cos()]\n", [Input([(3, 5)], requires_grad=True)])


def test_seeded_programs(tmp_path):
    # A process of its own has its padding poisoned, and a crash there is reported with its seed.
    command = [sys.executable, "-m", "tests.fuzz", f"0:{PROGRAMS}", "--folder", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"{PROGRAMS} programs" in run.stdout


def test_a_seed_always_gives_the_same_program():
    assert generate(3) == generate(3) != generate(4)


def test_a_slightly_wrong_gradient_is_found_by_the_printed_script(monkeypatch, capsys):
    monkeypatch.setattr(TABLE, "custom", {})
    torch2xla.register_converter(torch.ops.aten.sin.default)(lambda ctx, x: jnp.sin(x) + 1e-4)
    exec(COSINE.script(), {"__name__": "script"})
    printed = capsys.readouterr().out
    assert "status='wrong'" in printed and "gradient 0" in printed and "output 0" not in printed


def test_what_stock_cannot_run_is_set_apart():
    def program(x):
        torch._dynamo.graph_break()
        return [x + 1]

    assert check(program, [Input([(3,)])]).status == "stock error"
