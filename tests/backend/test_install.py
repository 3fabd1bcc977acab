"""The package works once installed, away from the checkout, beside a user's own converters.py."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USERS_SCRIPT = """
import sys, converters, torch
assert torch.compile(lambda x: x + 1, backend="xla_jax")(torch.ones(1)) == 2
import torch2xla
assert converters.MINE and torch2xla.stats().xla_calls == 1
assert torch2xla.__file__.startswith(sys.prefix)
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_last_commit_installs_and_passes_check(source, tmp_path):
    home, project = tmp_path / "environment", tmp_path / "project"
    python, pip = home / "bin" / "python", (sys.executable, "-m", "pip")
    venv.create(home)
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":  # by way of an sdist, which holds no links
        run("git", "clone", "-q", ROOT, "clone", cwd=tmp_path)
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=tmp_path)
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(*pip, "--python", python, "install", "--no-deps", requirement, cwd=tmp_path)

    # torch is gigabytes, so the libraries are borrowed. Their own .pth files are not run.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    assert (packages / "torch2xla" / "py.typed").exists()
    assert not (packages / "converters").exists()

    project.mkdir()
    (project / "converters.py").write_text("MINE = True\n")
    assert "OK: the answers match" in run(home / "bin" / "torch2xla", "check", cwd=project)
    run(python, "-c", USERS_SCRIPT, cwd=project)
