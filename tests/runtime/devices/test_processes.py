"""Two processes, of two CPU devices each, on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch2xla
from tests.helpers import on_xla
from tests.runtime.devices.worker import CHECKPOINT_AFTER, STEPS, setup
from tests.training.loops import EagerStep, classify


@pytest.fixture
def run(tmp_path):
    folder = tmp_path
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env.update(
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
        JAX_PLATFORMS="cpu",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        XDG_CACHE_HOME=str(folder),
    )
    command = [sys.executable, "-m", "tests.runtime.devices.worker"]
    workers = [
        subprocess.Popen(
            [*command, str(rank), str(port), folder], env=env, cwd=Path(__file__).parents[3]
        )
        for rank in range(2)
    ]
    try:
        assert [worker.wait(1200) for worker in workers] == [0, -signal.SIGKILL]
    finally:
        for worker in workers:
            worker.kill()
    return torch.load(folder / "report"), torch.load(folder / "checkpoint")


@pytest.mark.slow
def test_training_a_kill_a_checkpoint_and_distributed_data_parallel(run):
    report, (weights, state) = run
    model, optimizer, data = setup()
    eager = EagerStep(model, optimizer, classify)
    expected = [eager(*batch).detach() for batch in data[:STEPS]]
    torch.testing.assert_close(report["losses"], expected)
    assert "XLA failed on the device" in report["error"]
    assert "different weights" in report["mismatch"]

    model, optimizer, data = setup()
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    step = torch2xla.train_step(model, optimizer, classify, strict=True)
    with on_xla():
        resumed = [step(*batch) for batch in data[CHECKPOINT_AFTER:STEPS]]
    torch.testing.assert_close(resumed, expected[CHECKPOINT_AFTER:])

    model, _, data = setup()
    classify(model, *data[0]).backward()
    torch.testing.assert_close(report["ddp"], [[param.grad for param in model.parameters()]] * 2)
