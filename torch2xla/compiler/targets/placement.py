"""Where a graph runs, by `device=` and `mesh=`, and with what numerical settings."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import jax
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from torch2xla._compat import _jax
from torch2xla.compiler.targets.discovery import CPU, jax_device, local_devices, platform_of
from torch2xla.compiler.targets.sharding import Rules
from torch2xla.converters import Target
from torch2xla.options import Options


@dataclass(frozen=True)
class Placement:
    devices: tuple[jax.Device, ...]
    # How tensors are split over a mesh. None on one device.
    rules: Rules | None = None

    @cached_property
    def platform(self) -> str:
        return platform_of(self.devices[0])

    @cached_property
    def spans_processes(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @cached_property
    def is_absent(self) -> bool:
        """Whether the devices can only be compiled for."""
        return _jax.is_compile_only(self.devices[0])

    @cached_property
    def target(self) -> Target:
        """Of an accelerator, before torch's settings."""
        target = _target_of(self.devices[0])
        if self.rules is None or len(self.devices) == 1:
            return target
        mesh = tuple(self.rules.mesh.shape.items())
        return replace(target, sharded=True, mesh=mesh, batch_axes=self.rules.data_axes)

    def sharding(self, axes: Any = ()) -> Sharding:
        """By default, a whole copy on each device."""
        if self.rules is None:
            return make_single_device_sharding(self.devices[0])
        return NamedSharding(self.rules.mesh, PartitionSpec(*axes))


def placement_for(options: Options, home: torch.device) -> Placement | None:
    """None where the program runs on the tensors' own device, and shares their memory."""
    if options.mesh is not None:
        # Under jax.make_mesh's Explicit axes, XLA's partitioner would have no say.
        mesh = Mesh(options.mesh.devices, options.mesh.axis_names)
        return Placement(tuple(mesh.devices.flat), Rules(mesh, options.shardings))
    if options.device is None or options.device == home.type:
        return None
    device = local_devices(options.device)[0] if isinstance(options.device, str) else options.device
    is_home = platform_of(device) == home.type and device == jax_device(home)
    return None if is_home else Placement((device,))


def target_for(home: torch.device, placement: Placement | None = None) -> Target:
    """Reads torch's switches for TF32 and determinism, so it is asked at each call."""
    if placement is None and home == CPU:  # reading a device's `type` builds a string
        return _CPU_TARGETS[False]
    platform = placement.platform if placement else home.type
    sharded = placement is not None and len(placement.devices) > 1
    if platform == "cpu":
        return _CPU_TARGETS[sharded]
    matmul = _precision(torch.backends.cuda.matmul.fp32_precision)
    conv = _precision(torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    target = placement.target if placement else _target_of(jax_device(home))
    if platform != "cuda":
        return _with_settings(target, matmul, matmul, False)
    is_asked = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    return _with_settings(target, matmul, conv, is_asked)


@cache
def _target_of(device: jax.Device) -> Target:
    platform = platform_of(device)
    name = getattr(device, "compute_capability", "") if platform == "cuda" else device.device_kind
    number = re.search(r"\d+", name)  # "9.0", or "TPU v5 lite"
    return Target(platform, generation=int(number[0]) if number else 1)


@cache
def _with_settings(target: Target, matmul: str, conv: str, is_deterministic: bool) -> Target:
    return replace(
        target, matmul_precision=matmul, conv_precision=conv, is_deterministic=is_deterministic
    )


def _precision(setting: str) -> str:
    return "tensorfloat32" if setting == "tf32" else "highest"


_CPU_TARGETS = (Target("cpu", folds_rows=True, is_one_cpu=True), Target("cpu", sharded=True))
