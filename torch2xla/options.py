"""The options that every entry point takes, checked in one place."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from torch2xla.errors import OptionError, explain, user_line

# torch.compile's modes. They tune Inductor and CUDA graphs, so none changes an XLA program.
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

    # Not for users: generation sets these in subclasses.
    # The caller throws its state away after an error, so a failed check need not undo writes.
    disposable_state: ClassVar[bool] = False
    # The caller reruns the graph while its boolean result is true, so XLA may do that itself.
    repeats: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in ("strict", "freeze", "verify"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require(
            "new_shapes",
            self.new_shapes in ("auto", "compile", "torch"),
            '"auto", "compile" or "torch"',
        )
        self._require(
            "device",
            self.device is None or self.device in PLATFORMS or hasattr(self.device, "platform"),
            '"cpu", "cuda", "tpu" or a jax.Device',
        )
        self._require(
            "mesh", self.mesh is None or hasattr(self.mesh, "axis_names"), "a jax.sharding.Mesh"
        )
        self._require(
            "shardings",
            isinstance(self.shardings, Mapping) or self.shardings in (None, "data", "fsdp"),
            '"data", "fsdp" or a dict of name patterns to PartitionSpecs',
        )
        self._require("shardings", self.shardings is None or self.mesh is not None, "a mesh= too")
        self._require("device", self.device is None or self.mesh is None, "None beside a mesh")
        self._require(
            "cache_dir",
            isinstance(self.cache_dir, str | os.PathLike | bool | None) and self.cache_dir != "",
            "a folder, or False",
        )
        self._require(
            "xla_options", isinstance(self.xla_options, Mapping), "a dict of XLA's compiler options"
        )

    def _require(self, name: str, ok: bool, expected: str) -> None:
        if not ok:
            cause = f"The option {name} cannot be {getattr(self, name)!r}."
            raise OptionError(explain(cause, user_line(), f"Pass {expected}."))


def parse_options(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    options = dict(options or {})
    mode = options.pop("mode", mode)
    if mode is not None and mode not in MODES:
        remedy = f"The modes are {', '.join(MODES)}."
        raise OptionError(explain(f"Unknown mode {mode!r}.", user_line(), remedy))
    known = [option.name for option in fields(Options)]
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            cause = f"Unknown option {name!r}." + (f" Did you mean {close[0]!r}?" if close else "")
            raise OptionError(explain(cause, user_line(), f"The options are {', '.join(known)}."))
    return Options(**options)
