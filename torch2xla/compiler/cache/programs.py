"""XLA executables in the disk cache."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import serialize_executable

from torch2xla._compat import _jax
from torch2xla.compiler.cache import preloading
from torch2xla.compiler.cache.folder import DiskCache
from torch2xla.compiler.cache.key import Key
from torch2xla.errors import summary
from torch2xla.options import Options

log = logging.getLogger(__name__)

# Every other setting of JAX's counts. These only report, choose devices, or are set aside while
# we lower. Pallas adds its own on import, and a program that uses it is keyed by its lowered code.
_HARMLESS = re.compile(
    "_log|dump|cache|traceback|_guard|pprint|platform|_devices?$|pallas|mosaic"
    "|enable_x64|disable_jit|debug_nans|debug_infs|matmul_precision|numpy_.*_promotion"
)


class ProgramCache:
    """Finds the programs for certain devices and options."""

    def __init__(self, options: Options, devices: Sequence[jax.Device]) -> None:
        self._disk = DiskCache.open(options)
        self._devices = list(devices)
        self._journal = preloading.journals.get(options) if len(devices) == 1 else None
        self._setting = (
            sorted(options.xla_options.items()),
            [(d.id, d.device_kind, d.client.platform_version) for d in devices],
            [getattr(device, "coords", None) for device in devices],
            [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
            [argument for argument in sys.argv if argument.startswith("--xla")],
            _jax.cudnn_version() if devices[0].platform == "gpu" else None,
            sorted(item for item in jax.config.values.items() if not _HARMLESS.search(item[0])),
        )

    def load(self, key: Key) -> tuple[list[jax.stages.Compiled], Any] | None:
        """The programs and the notes that were stored with them."""
        if self._disk is None:
            return None
        try:
            if (entry := self._disk.load(key := key.joined(self._setting))) is None:
                return None
            loaded = self._journal and self._journal.take(key)
            programs = loaded or preloading.deserialized(entry[0], self._devices)
            self._note(key)
            return programs, entry[1]
        except Exception as error:
            log.info("Ignoring a cache entry that does not load: %s", summary(error))
            return None

    def store(self, key: Key, programs: Sequence[jax.stages.Compiled], notes: Any) -> None:
        if self._disk is None:
            return
        try:
            entry = [serialize_executable.serialize(program) for program in programs], notes
            self._disk.store(key := key.joined(self._setting), entry)
            self._note(key)
        except Exception as error:  # a program with a Python callback, for one
            log.info("This program cannot be cached: %s", summary(error))

    def _note(self, key: Key) -> None:
        if self._journal:
            self._journal.note(key, self._devices[0])
