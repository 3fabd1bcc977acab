"""Finds the JAX device behind a platform or a torch device."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import jax
import torch

from torch2xla._compat import _jax
from torch2xla._support import environment
from torch2xla.compiler.targets import forks
from torch2xla.errors import Error, explain, user_line
from torch2xla.graph.spec import TensorSpec

CPU = torch.device("cpu")
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
# JAX refuses to start if both are set.
_SHARE_NAMES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# What XLA's pool may grow to. The rest is for CUDA's context, its libraries and NCCL.
POOL_SHARE = 0.95


def home_device(specs: Iterable[TensorSpec]) -> torch.device:
    """Where a graph's tensors are. CPU scalars beside CUDA tensors do not count."""
    return next((spec.device for spec in specs if spec.device.type == "cuda"), CPU)


@contextmanager
def starting_jax() -> Iterator[None]:
    """The settings that JAX reads once, as it loads its plugins. The user's own come first."""
    forks.refuse_in_forked_child("run XLA")
    # By default JAX takes 75% of each card from torch at once, and can never have more.
    wanted = {PREALLOCATE: "false"}
    if PREALLOCATE not in os.environ and not any(map(os.environ.get, _SHARE_NAMES)):
        wanted[_SHARE_NAMES[0]] = str(POOL_SHARE)
    if not _jax.has_nvidia_gpu():  # the check would fail, and keep the compiler from loading
        wanted["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    with ExitStack() as stack:
        for name, value in wanted.items():
            stack.enter_context(environment.variable(name, os.environ.get(name, value)))
        yield


def local_devices(platform: str) -> list[jax.Device]:
    """This process's devices of a platform. Having none is an error."""
    with starting_jax():
        try:
            return jax.local_devices(backend=platform)
        except RuntimeError as error:
            cause = f"This needs a {platform} device, and JAX has none: {error}"
            raise Error(explain(cause, user_line(), install_advice(platform))) from None


def start_beside_torch() -> None:
    """For code that goes on to use JAX itself, on a card that torch already uses."""
    if torch.cuda.is_initialized() and not _jax.has_started():
        with starting_jax():
            jax.devices()


def install_advice(platform: str) -> str:
    unset = "leave JAX_PLATFORMS unset"
    if platform == "cpu":
        return f"Add cpu to JAX_PLATFORMS, or {unset}."
    return f"Run `{install_command(platform)}`, and {unset}. `torch2xla doctor` checks both."


def install_command(platform: str) -> str:
    """cuDNN for CUDA 13 installs over the files of cuDNN for CUDA 12, which torch may need."""
    is_older = platform == "cuda" and (torch.version.cuda or "").startswith("12.")
    return f'pip install "torch2xla[{"cuda12" if is_older else platform}]"'


def platform_of(device: jax.Device) -> str:
    return "cuda" if device.platform == "gpu" else device.platform


@cache
def jax_device(device: torch.device) -> jax.Device:
    devices = local_devices(device.type)
    if device.type == "cpu":
        return devices[0]
    for candidate in devices:
        if candidate.local_hardware_id == (device.index or 0):
            return candidate
    cause = f"The tensors are on {device}, and JAX sees only {devices}."
    raise Error(explain(cause, user_line(), "Leave JAX_CUDA_VISIBLE_DEVICES unset."))
