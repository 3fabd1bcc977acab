"""The arguments of one `wrap` call, and their form in a pickle."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

from torch2xla.errors import Error, OptionError, explain, user_line
from torch2xla.options import Options, parse_options
from torch2xla.runtime.weights.frozen import Snapshot

# Raise this when the stored form changes, and keep reading every earlier one.
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Settings:
    fullgraph: bool = False
    dynamic: bool | None = None
    given: Mapping[str, Any] = field(default_factory=dict)
    snapshot: Snapshot = field(default_factory=Snapshot, compare=False, repr=False)
    options: Options = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.fullgraph, bool):
            cause = f"fullgraph cannot be {self.fullgraph!r}."
            raise OptionError(explain(cause, user_line(), "Pass True or False."))
        if not isinstance(self.dynamic, bool | None):
            cause = f"dynamic cannot be {self.dynamic!r}."
            raise OptionError(explain(cause, user_line(), "Pass True, False or None."))
        object.__setattr__(self, "options", parse_options(self.given))
        object.__setattr__(self.options, "snapshot", self.snapshot)

    def to_plain(self) -> dict[str, Any]:
        """Only numbers, strings, lists and dicts, since JAX's devices and meshes do not pickle."""
        options = {name: _to_plain(name, value) for name, value in self.given.items()}
        return {
            "version": FORMAT_VERSION,
            "fullgraph": self.fullgraph,
            "dynamic": self.dynamic,
            "options": options,
        }

    @classmethod
    def from_plain(cls, stored: Mapping[str, Any]) -> Settings:
        if stored["version"] > FORMAT_VERSION:
            cause = (
                f"This wrapper was saved in format {stored['version']}, "
                f"and this torch2xla reads formats up to {FORMAT_VERSION}."
            )
            raise Error(explain(cause, user_line(), "Upgrade torch2xla."))
        options = {name: _from_plain(name, value) for name, value in stored["options"].items()}
        return cls(stored["fullgraph"], stored["dynamic"], options)


def _to_plain(name: str, value: Any) -> Any:
    if isinstance(value, jax.Device):
        return {"platform": value.platform, "id": value.id}
    if isinstance(value, Mesh):
        return {
            "devices": [_to_plain("device", device) for device in value.devices.flat],
            "axes": dict(value.shape),
            "axis_types": [kind.name for kind in value.axis_types],
        }
    if isinstance(value, Mapping):
        is_specs = name == "shardings"
        return {key: list(item) if is_specs else item for key, item in value.items()}
    if name == "buckets" and value is not None:
        return list(map(int, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _from_plain(name: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if name == "device":
        return _find_device(value)
    if name == "mesh":
        devices = np.array([_find_device(device) for device in value["devices"]])
        kinds = tuple(AxisType[kind] for kind in value["axis_types"])
        return Mesh(devices.reshape(*value["axes"].values()), tuple(value["axes"]), kinds)
    if name == "shardings":
        return {pattern: PartitionSpec(*axes) for pattern, axes in value.items()}
    return value


def _find_device(stored: Mapping[str, Any]) -> jax.Device:
    try:
        devices = jax.devices(stored["platform"])
    except RuntimeError:
        devices = []
    for device in devices:
        if device.id == stored["id"]:
            return device
    cause = (
        f"This wrapper was saved for {stored['platform']} device {stored['id']}, which is absent."
    )
    remedy = "Save torch2xla.unwrap(model) or its state_dict(), and wrap it after loading."
    raise Error(explain(cause, user_line(), remedy))
