"""The package works once installed, away from the checkout, beside a user's own converters.py."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Read before each test gets a cache folder of its own, so that the models are downloaded once.
_CACHES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
HF_HOME = os.environ.get("HF_HOME", str(_CACHES / "huggingface"))
USERS_SCRIPT = """
import sys, converters, torch
assert torch.compile(lambda x: x + 1, backend="xla_jax")(torch.ones(1)) == 2
import torch2xla
assert converters.MINE and torch2xla.stats().xla_calls == 1
assert torch2xla.__file__.startswith(sys.prefix)
"""
# Runs an example as `python example.py` does, and then says whose torch2xla did the work.
WITNESS = """
import runpy, sys
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
files = [m.__file__ for name, m in sys.modules.items() if name.partition(".")[0] == "torch2xla"]
assert all(file.startswith(sys.prefix) for file in files), files
if files:
    print("XLA calls:", sys.modules["torch2xla"].stats().xla_calls)
"""
USED_XLA = r"XLA calls: [1-9]"
# Each example's command lines, and what each has to print. One that is not here fails its test.
EXAMPLES = {
    "call_jax_from_torch.py": {"": "XLA calls in the forward pass: 1"},
    "chat.py": {"--tokens 8": USED_XLA},
    "embeddings.py": {"--texts 32": USED_XLA},
    "finetune_with_optax.py": {"": r"accuracy in PyTorch: (0\.9|1\.0)"},
    "generate_without_torch.py": {
        "export chat --int8 --tokens 12": "Wrote",
        "serve chat": "Paris.*torch imported: False",
    },
    "lora.py": {"--steps 2": USED_XLA},
    "serve_without_torch.py": {
        "export model.bin": "",
        "serve model.bin": r"\(4, 30, 3\).*torch imported: False",
    },
    "trainer.py": {"--steps 2": USED_XLA},
}

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["HF_HOME"] = HF_HOME
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


@pytest.fixture(scope="module", params=["wheel", "git"])
def home(request, tmp_path_factory):
    """An environment in which the last commit is installed."""
    folder = tmp_path_factory.mktemp(request.param)
    home, pip = folder / "environment", (sys.executable, "-m", "pip")
    venv.create(home)
    run("git", "clone", "-q", ROOT, "clone", cwd=folder)
    requirement = f"git+{(folder / 'clone').as_uri()}"
    if request.param == "wheel":  # by way of an sdist, which holds no links
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=folder)
        (requirement,) = folder.glob("dist/*.whl")
    run(*pip, "--python", home / "bin" / "python", "install", "--no-deps", requirement, cwd=folder)
    shutil.move(folder / "clone" / "examples", home)
    shutil.rmtree(folder / "clone")

    # torch is gigabytes, so the libraries are borrowed. Their own .pth files are not run.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    assert (packages / "torch2xla" / "py.typed").exists()
    assert not (packages / "converters").exists()
    return home


@pytest.fixture
def project(tmp_path):
    (tmp_path / "converters.py").write_text("MINE = True\n")
    return tmp_path


def test_the_last_commit_installs_and_passes_check(home, project):
    assert "OK: the answers match" in run(home / "bin" / "torch2xla", "check", cwd=project)
    run(home / "bin" / "python", "-c", USERS_SCRIPT, cwd=project)


@pytest.mark.parametrize("has_compiler", [True, False])
def test_the_kernels_come_with_it_and_are_not_needed(home, project, has_compiler, monkeypatch):
    monkeypatch.setenv("CXX", "c++" if has_compiler else "no-such-compiler")
    command = f"{shlex.quote(str(home / 'bin/torch2xla'))} check 2>&1"
    report = run("sh", "-c", command, cwd=project)
    assert "OK: the answers match" in report
    assert report.count("could not build its CPU kernels") == (not has_compiler)


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_every_example_runs(home, project, name):
    shutil.copy(home / "examples" / name, project)
    for arguments, expected in EXAMPLES[name].items():
        command = (home / "bin" / "python", "-c", WITNESS, name, *arguments.split())
        assert re.search(expected, run(*command, cwd=project), re.DOTALL)
