"""`torch2xla doctor`: what is installed, whether each device works, and how to mend it."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import jax
import torch

from torch2xla.backend import xla_jax
from torch2xla.compiler.cache import library
from torch2xla.compiler.cache.folder import DiskCache
from torch2xla.compiler.targets import discovery
from torch2xla.errors import Error, summary
from torch2xla.options import PLATFORMS, Options

_REQUIRED = ("torch2xla", "torch", "jax", "jaxlib")
_OPTIONAL = ("jax-cuda13-plugin", "jax-cuda12-plugin", "libtpu", "flax", "transformers")

# What is wrong, and what to do.
Problem = tuple[str, str]


def main() -> int:
    """Prints the report. The exit status is 1 if it found a problem."""
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in (*_REQUIRED, *_OPTIONAL):
        if (version := _version(name)) or name in _REQUIRED:
            print(f"  {name} {version or '(not installed as a package)'}")
    for name in ("JAX_PLATFORMS", "XLA_FLAGS", "CUDA_VISIBLE_DEVICES"):
        if name in os.environ:
            print(f"  {name}={os.environ[name]}")

    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    seen = {name: _jax_devices(name) for name in PLATFORMS}
    print("torch sees:", ", ".join(map(str, ["cpu", *gpus])))
    print("JAX sees:", ", ".join(str(d) for found in seen.values() for d in found) or "nothing")

    problems = [*_setup_problems(bool(gpus), seen), *_kernel_problems()]
    runs: list[tuple[torch.device, Any]] = [(discovery.CPU, d) for ds in seen.values() for d in ds]
    runs += [(gpu, None) for gpu in gpus if seen["cuda"]]
    for home, device in runs:
        label = f"{home} tensors on {device or home}"
        failure = _try_program(home, device)
        print(f"  {label}: {failure or 'ok'}")
        if failure:
            remedy = "Check that the device is free, and that its driver suits this JAX."
            problems.append((f"A small program failed with {label}.", remedy))

    for problem, remedy in problems:
        print(f"\nProblem: {problem}\n    Fix: {remedy}")
    if not problems:
        print("No problems found.")
    return int(bool(problems))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _jax_devices(name: str) -> list[jax.Device]:
    try:
        return discovery.local_devices(name)
    except Error:
        return []


def _setup_problems(torch_has_gpu: bool, seen: dict[str, list[jax.Device]]) -> Iterator[Problem]:
    if "xla_jax" not in torch.compiler.list_backends():
        yield 'torch.compile does not know backend="xla_jax".', "Run `pip install torch2xla`."
    if not seen["cpu"]:
        yield "JAX has no CPU device.", "Unset JAX_PLATFORMS, or add cpu to it."
    if torch_has_gpu and not seen["cuda"]:
        yield "torch sees a GPU, and JAX does not.", discovery.install_advice("cuda")
    if seen["cuda"] and not torch_has_gpu:
        yield (
            "JAX sees a GPU, and torch does not.",
            'Install a CUDA build of torch, or keep tensors on the CPU and pass device="cuda".',
        )
    if torch_has_gpu and os.environ.get(discovery.PREALLOCATE, "false").lower() not in (
        "false",
        "0",
    ):
        yield (
            "JAX will take most of the GPU's memory from torch.",
            f"Unset {discovery.PREALLOCATE}.",
        )
    if _version("libtpu") and not seen["tpu"]:
        yield "libtpu is installed, and JAX sees no TPU.", "Check that no other process holds it."
    if DiskCache.open(Options()) is None:
        yield (
            "The compile cache cannot be used, so each process compiles afresh.",
            "Make its folder writable by you alone, or pass another cache_dir.",
        )


def _kernel_problems() -> Iterator[Problem]:
    try:
        print(f"CPU kernels: built for vectors of {library.load(Options()).lanes} floats")
    except (OSError, ValueError) as error:
        yield f"The CPU kernels cannot be built, so models run slower: {error}.", library.REMEDY


def _try_program(home: torch.device, device: jax.Device | None) -> str | None:
    """What went wrong in a forward and backward pass, if anything."""

    def outcome(function: Any) -> Any:
        x = torch.linspace(-1, 1, 64, device=home).view(8, 8).requires_grad_()
        y = function(x)
        return y, torch.autograd.grad(y, x)

    def program(x: torch.Tensor) -> torch.Tensor:
        return (x @ x).tanh().sum()

    options: dict[str, Any] = {"device": device, "strict": True, "cache_dir": False}
    options["kernels"] = False  # which have a check of their own
    try:
        torch.compiler.reset()
        compiled = torch.compile(program, backend=xla_jax, fullgraph=True, options=options)
        torch.testing.assert_close(outcome(compiled), outcome(program), rtol=1e-2, atol=1e-2)
    except Exception as error:
        return summary(error)
    return None
