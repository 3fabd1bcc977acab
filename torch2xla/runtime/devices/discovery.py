"""Which JAX device runs a graph, and with what numerical settings."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

import jax
import torch

from torch2xla import _environment
from torch2xla.converters import Target
from torch2xla.errors import Error, explain, user_line
from torch2xla.graph.spec import TensorSpec
from torch2xla.runtime.devices import forks

if TYPE_CHECKING:
    from torch2xla.runtime.devices.placement import Placement

CPU = torch.device("cpu")
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def home_device(specs: Iterable[TensorSpec]) -> torch.device:
    """Where a graph's tensors are. CPU scalars beside CUDA tensors do not count."""
    return next((spec.device for spec in specs if spec.device.type == "cuda"), CPU)


def local_devices(platform: str) -> list[jax.Device]:
    """This process's devices of a platform. Having none is an error."""
    forks.refuse_in_forked_child("run XLA")
    # JAX reads this once, as it starts, and by default takes 75% of each card from torch.
    with _environment.variable(PREALLOCATE, os.environ.get(PREALLOCATE, "false")):
        try:
            return jax.local_devices(backend=platform)
        except RuntimeError as error:
            cause = f"This needs a {platform} device, and JAX has none: {error}"
            raise Error(explain(cause, user_line(), install_advice(platform))) from None


def install_advice(platform: str) -> str:
    unset = "leave JAX_PLATFORMS unset"
    if platform == "cpu":
        return f"Add cpu to JAX_PLATFORMS, or {unset}."
    return (
        f'Run `pip install "torch2xla[{platform}]"`, and {unset}. `torch2xla doctor` checks both.'
    )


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


def target_for(home: torch.device, placement: Placement | None = None) -> Target:
    """Reads torch's TF32 switches, so it is asked at each call."""
    if placement is None and home == CPU:  # reading a device's `type` builds a string
        return _CPU_TARGETS[False]
    platform = placement.platform if placement else home.type
    sharded = placement is not None and len(placement.devices) > 1
    if platform == "cpu":
        return _CPU_TARGETS[sharded]
    matmul = _precision(torch.backends.cuda.matmul.fp32_precision)
    conv = _precision(torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    return Target(platform, matmul, conv if platform == "cuda" else matmul, sharded)


def _precision(setting: str) -> str:
    return "tensorfloat32" if setting == "tf32" else "highest"


# Without matrix units, XLA's bfloat16 kernels are two to three times slower than its float32 ones.
_HAS_MATRIX_UNITS = torch.cpu.get_capabilities().get("amx_bf16", True)
_CPU_TARGETS = Target("cpu", widens_products=not _HAS_MATRIX_UNITS), Target("cpu", sharded=True)
