import subprocess
import sys

import jax
import pytest
import torch

from tests.helpers import on_xla
from torch2xla.tools.cli import doctor


@pytest.fixture
def two_cpus(monkeypatch):
    cpus = jax.devices("cpu")[:2]
    monkeypatch.setattr(doctor, "_jax_devices", lambda name: cpus if name == "cpu" else [])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def test_a_healthy_machine(two_cpus, capsys):
    with on_xla() as grown:
        assert doctor.main() == 0
    report = capsys.readouterr().out
    assert report.count(": ok") == 2 and grown.xla_calls == 4
    assert f"jax {jax.__version__}" in report


def test_a_gpu_that_only_torch_sees(two_cpus, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(doctor, "_try_program", lambda *_: None)
    assert doctor.main() == 1
    assert "torch2xla[cuda]" in capsys.readouterr().out


@pytest.mark.slow
def test_importing_does_not_start_jax():
    """Else JAX would take the GPU's memory, and jax.distributed.initialize would be too late."""
    code = (
        "import torch2xla.tools.cli.doctor, torch2xla.training, torch2xla._compat._jax as p\n"
        "torch2xla.converters.TABLE.find('aten.add.Tensor')\n"
        "assert not p.has_started()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
