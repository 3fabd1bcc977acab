"""Which JAX device runs a graph, and with what numerical settings."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cache
from unittest import mock

import jax
import torch

from torch2xla.converters import Target
from torch2xla.errors import Error, explain, user_line
from torch2xla.graph.spec import TensorSpec

CPU = torch.device("cpu")
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def home_device(specs: Iterable[TensorSpec]) -> torch.device:
    """Where a graph's tensors are. CPU scalars beside CUDA tensors do not count."""
    return next((spec.device for spec in specs if spec.device.type == "cuda"), CPU)


@cache
def jax_device(device: torch.device) -> jax.Device:
    # JAX reads this once, as it starts, and by default takes 75% of each card from torch.
    with mock.patch.dict(os.environ, {_PREALLOCATE: os.environ.get(_PREALLOCATE, "false")}):
        try:
            devices = jax.local_devices(backend=device.type)
        except RuntimeError as error:
            cause = f"The tensors are on {device}, and JAX has no {device.type} device: {error}"
            remedy = "Install torch2xla[cuda], and leave JAX_PLATFORMS unset."
            raise Error(explain(cause, user_line(), remedy)) from None
    if device.type == "cpu":
        return devices[0]
    return next(d for d in devices if d.local_hardware_id == (device.index or 0))


def target_for(device: torch.device) -> Target:
    if device.type == "cpu":
        return _CPU_TARGET
    backends = torch.backends
    return Target(
        "cuda",
        matmul_precision=_precision(backends.cuda.matmul.fp32_precision),
        conv_precision=_precision(backends.cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
    )


def _precision(setting: str) -> str:
    return "tensorfloat32" if setting == "tf32" else "highest"


_CPU_TARGET = Target("cpu")
