import gc
import logging
import os
import shlex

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


@pytest.fixture(scope="session", autouse=True)
def kernels_built_once(tmp_path_factory):
    """Many tests start a process with an empty cache. Its compiler copies the first one's work."""
    folder = tmp_path_factory.mktemp("compiler")
    (folder / "once.sh").write_text(
        f'''for output; do :; done; kept="$(dirname "$0")/kept.so"
        [ -f "$kept" ] && exec cp "$kept" "$output"
        {os.environ.get("CXX", "c++")} "$@" && cp "$output" "$kept.$$" && mv "$kept.$$" "$kept"'''
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", shlex.join(["sh", str(folder / "once.sh")]))
        yield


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
