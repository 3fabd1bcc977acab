"""One of two training processes: `python -m tests.runtime.devices.worker RANK PORT FOLDER`."""

import os
import signal
import sys
import time
from pathlib import Path

import jax
import torch
from jax._src import distributed, xla_bridge
from jaxlib import _jax
from torch.nn.parallel import DistributedDataParallel

import torch2xla
from tests.helpers import compile_strict, on_xla
from tests.training.loops import adamw, batches, classify, mlp

STEPS, CHECKPOINT_AFTER = 6, 4


def setup():
    torch.manual_seed(0)
    model = mlp()
    return model, adamw(model), batches(STEPS + 1)


def join(rank, port):
    """Both the coordinator and the collectives listen on the loopback interface alone."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(gloo))


class Outer(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x)


def ddp_gradients(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    gradients = []
    for make in (
        lambda model: compile_strict(DistributedDataParallel(Outer(model)), fullgraph=False),
        lambda model: DistributedDataParallel(torch2xla.wrap(model, strict=True)),
    ):
        model, _, data = setup()
        parallel = make(model)  # it must outlive the backward pass, to average the gradients
        with on_xla():
            classify(parallel, *(t.chunk(2)[rank] for t in data[0])).backward()
        gradients.append([param.grad for param in model.parameters()])
    torch.distributed.destroy_process_group()
    return gradients


def main(rank, port, folder):
    join(rank, port)
    report = {"ddp": ddp_gradients(rank, folder), "losses": []}
    options = {"mesh": jax.make_mesh((4,), ("data",)), "shardings": "fsdp", "strict": True}
    model, optimizer, data = setup()
    try:
        other = torch.nn.Linear(1, 1 + rank)
        torch2xla.train_step(other, adamw(other), classify, **options)
    except torch2xla.Error as error:
        report["mismatch"] = str(error)

    step = torch2xla.train_step(model, optimizer, classify, **options)
    parts = [[t.chunk(2)[rank] for t in batch] for batch in data]
    for done, part in enumerate(parts[:STEPS], 1):
        report["losses"].append(step(*part))
        if done == CHECKPOINT_AFTER:
            state = model.state_dict(), optimizer.state_dict()
            if rank == 0:
                torch.save(state, folder / "checkpoint")
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    try:
        step(*parts[STEPS])
    except torch2xla.Error as error:
        report["error"] = str(error)
        print(f"raised after {time.monotonic() - start:.2f} s: {error}", flush=True)
    torch.save(report, folder / "report")
    os._exit(0)  # JAX's shutdown would wait for the dead process


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
