import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(monkeypatch, name, *args):
    monkeypatch.setattr(sys, "argv", [name, *args])
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.slow
def test_finetune_with_optax(monkeypatch):
    assert run(monkeypatch, "finetune_with_optax.py")["accuracy"] > 0.9


def test_call_jax_from_torch(monkeypatch, capsys):
    assert run(monkeypatch, "call_jax_from_torch.py")["model"].decay.grad.abs().min() > 0
    assert "forward pass: 1\n" in capsys.readouterr().out


def test_serve_without_torch(monkeypatch, tmp_path):
    name, path = "serve_without_torch.py", str(tmp_path / "model.bin")
    run(monkeypatch, name, "export", path)
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / name, "serve", path])
    assert b"(4, 30, 3)" in printed and b"torch imported: False" in printed


@pytest.mark.slow
def test_generate_without_torch(monkeypatch, tmp_path):
    name = "generate_without_torch.py"
    run(monkeypatch, name, "export", str(tmp_path), "--int8", "--tokens", "12")
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / name, "serve", tmp_path])
    assert b"Paris" in printed and b"torch imported: False" in printed
