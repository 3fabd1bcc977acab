"""The options that every entry point takes, checked in one place."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, ClassVar

from torch2xla.errors import OptionError, explain, user_line

# torch.compile's modes. Only the last two change an XLA program.
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
PLATFORMS = ("cpu", "cuda", "tpu")


@dataclass(frozen=True, eq=False)
class Options:
    strict: bool = False
    new_shapes: str = "auto"
    device: Any = None
    freeze: bool = False
    mesh: Any = None
    shardings: Any = None
    cache_dir: str | os.PathLike[str] | bool | None = None
    verify: bool = False
    xla_options: Mapping[str, Any] = field(default_factory=dict)
    buckets: Sequence[int] | None = None
    background: bool = False
    mode: str | None = None
    kernels: bool = True
    # Not an option: the weights of one `wrap` call, as `freeze` found them.
    snapshot: ClassVar[Any] = None

    @property
    def autotunes(self) -> bool:
        return self.mode in MODES[-2:]

    def __post_init__(self) -> None:
        for name in ("strict", "freeze", "verify", "background", "kernels"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require(
            "new_shapes",
            _is_one_of(self.new_shapes, ("auto", "compile", "torch")),
            '"auto", "compile" or "torch"',
        )
        self._require(
            "buckets",
            self.buckets is None or _are_sizes(self.buckets),
            "a list of one or more positive integers",
        )
        is_padded = self.new_shapes == "auto"
        self._require(
            "buckets", self.buckets is None or is_padded, 'it only with new_shapes="auto"'
        )
        self._require(
            "device",
            self.device is None
            or _is_one_of(self.device, PLATFORMS)
            or hasattr(self.device, "client"),
            '"cpu", "cuda", "tpu" or a jax.Device',
        )
        has_devices = type(self.mesh).__name__ == "Mesh" and not self.mesh.empty
        self._require("mesh", self.mesh is None or has_devices, "a jax.sharding.Mesh of devices")
        self._require(
            "shardings",
            isinstance(self.shardings, Mapping | None)
            or _is_one_of(self.shardings, ("data", "fsdp")),
            '"data", "fsdp" or a dict of name patterns to PartitionSpecs',
        )
        self._require("shardings", self.shardings is None or self.mesh is not None, "a mesh= too")
        self._require("device", self.device is None or self.mesh is None, "None beside a mesh")
        for name in ("strict", "device", "mesh"):
            self._require(
                "background",
                not self.background or getattr(self, name) in (None, False),
                f"it without {name}=, under which no call can run in PyTorch meanwhile",
            )
        self._require(
            "background",
            not (self.background and self.autotunes),
            f"it without mode={self.mode!r}, whose timings need an idle processor",
        )
        self._require(
            "cache_dir",
            isinstance(self.cache_dir, bool | None) or _is_folder_name(self.cache_dir),
            "a folder, or False. A path cannot have a NUL, or the ~ of an unknown user",
        )
        self._require(
            "xla_options",
            isinstance(self.xla_options, Mapping)
            and all(isinstance(name, str) for name in self.xla_options)
            and all(isinstance(value, str | int | float) for value in self.xla_options.values()),
            "a dict from the names of XLA's compiler options to strings, numbers or booleans",
        )

    def _require(self, name: str, ok: bool, expected: str) -> None:
        if not ok:
            cause = f"The option {name} cannot be {getattr(self, name)!r}."
            raise OptionError(explain(cause, user_line(), f"Pass {expected}."))


@dataclass(frozen=True)
class Contract:
    """What the code that calls a graph promises it, or needs of it. Users do not set these."""

    # The caller throws its state away after an error, so a failed check need not undo writes.
    disposable_state: bool = False
    # The caller reruns the graph while its boolean result is true, so XLA may do that itself.
    repeats: bool = False
    # No size waits in PyTorch for its program.
    always_compiles: bool = False
    # Eager code goes on from here and may resize a result, which XLA's memory does not allow.
    resizable_results: bool = False


def _is_one_of(value: Any, names: tuple[str, ...]) -> bool:
    return isinstance(value, str) and value in names


def _are_sizes(value: Any) -> bool:
    if not isinstance(value, list | tuple | range | set | frozenset) or not value:
        return False
    return all(isinstance(n, Integral) and not isinstance(n, bool) and int(n) > 0 for n in value)


def _is_folder_name(value: Any) -> bool:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name or "\0" in name:
        return False
    try:
        return not os.fsencode(os.path.expanduser(name)).startswith(b"~")
    except UnicodeError:
        return False


def parse_options(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    options = dict(options or {})
    mode = options.setdefault("mode", mode)
    if mode is not None and not _is_one_of(mode, MODES):
        remedy = f"The modes are {', '.join(MODES)}."
        raise OptionError(explain(f"Unknown mode {mode!r}.", user_line(), remedy))
    known = [option.name for option in fields(Options)]
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            cause = f"Unknown option {name!r}." + (f" Did you mean {close[0]!r}?" if close else "")
            raise OptionError(explain(cause, user_line(), f"The options are {', '.join(known)}."))
    return Options(**options)
