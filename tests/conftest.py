import gc
import logging
import os

# Read as JAX starts. Every CPU device but the first stands for one that torch cannot see.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
)
# With no card, JAX's CUDA plugin would fail that check, and log it.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
# So that junk which reached a result would show.
os.environ["TORCH2XLA_POISON_PADDING"] = "1"

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the zoo's models run")


def pytest_collection_finish():
    # pytest listens to a logger that does not propagate, and torch would then print each graph.
    logging.getLogger("torch.__trace").propagate = True
    gc.freeze()  # or each full collection spends most of a second on the libraries' objects


@pytest.fixture(autouse=True)
def fresh_start(request, tmp_path, monkeypatch):
    """Each test compiles for itself: no Dynamo state, and an empty disk cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    if request.path.parent.name in ("module", "project", "tools"):  # which run what users get
        monkeypatch.setattr("torch2xla.runtime.sizes.ports.IS_POISONED", False)
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def compiled_programs(monkeypatch):
    """Each program that XLA compiles during the test."""
    from torch2xla.compiler import executable

    made, compile_ = [], executable._compile

    def recording(*args):
        programs = compile_(*args)
        made.append(programs[0])
        return programs

    monkeypatch.setattr(executable, "_compile", recording)
    return made
