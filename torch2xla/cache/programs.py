"""XLA executables in the disk cache."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.experimental import serialize_executable

from torch2xla.cache.folder import DiskCache, cache_key
from torch2xla.lowering.walker import summary
from torch2xla.options import Options

log = logging.getLogger(__name__)


class ProgramCache:
    """Finds programs for certain devices and options, by anything whose repr identifies them."""

    def __init__(self, options: Options, devices: Sequence[jax.Device]) -> None:
        self._disk = DiskCache.open(options)
        self._devices = list(devices)
        self._setting = (
            sorted(options.xla_options.items()),
            (options.disposable_state, options.repeats),
            [(d.id, d.device_kind, d.client.platform_version) for d in devices],
            jax.threefry_partitionable.value,
        )

    def load(self, identity: Any) -> tuple[list[jax.stages.Compiled], Any] | None:
        """The programs and the notes that were stored with them."""
        if self._disk is None:
            return None
        try:
            if (entry := self._disk.load(cache_key(self._setting, identity))) is None:
                return None
            load = partial(
                serialize_executable.deserialize_and_load,
                backend=self._devices[0].client,
                execution_devices=self._devices,
            )
            return [load(*parts) for parts in entry[0]], entry[1]
        except Exception as error:
            log.info("Ignoring a cache entry that does not load: %s", summary(error))
            return None

    def store(self, identity: Any, programs: Sequence[jax.stages.Compiled], notes: Any) -> None:
        if self._disk is None:
            return
        try:
            entry = [serialize_executable.serialize(program) for program in programs], notes
            self._disk.store(cache_key(self._setting, identity), entry)
        except Exception as error:  # a program with a Python callback, for one
            log.info("This program cannot be cached: %s", summary(error))
