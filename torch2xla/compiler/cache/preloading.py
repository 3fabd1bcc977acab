"""Loads the programs of a model's last run in the background, while its records are checked.

It starts with the first call and not with `wrap`, since a process that has started XLA cannot fork.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax
from jax.experimental import serialize_executable

from torch2xla.compiler import background
from torch2xla.compiler.cache import library
from torch2xla.compiler.cache.folder import DiskCache
from torch2xla.compiler.cache.key import Key, library_key
from torch2xla.compiler.targets import forks
from torch2xla.options import Options

# A program that this run does not ask for stays in memory for nothing.
MAX_PROGRAMS = 4


class Journal:
    """The first programs that one wrapper or step used, each with its device."""

    def __init__(self, disk: DiskCache, key: Key, options: Options) -> None:
        self._disk, self._key = disk, key
        self._stored: list[tuple[Key, str, int]] = disk.load(key) or []
        self._used: list[tuple[Key, str, int]] = []
        self._loading: dict[str, Future[Any]] = {}
        # A program cannot be loaded before the kernels that it calls.
        if self._stored and options.kernels and disk.has(library_key()):
            library.features(options)
        for entry in self._stored:
            self._loading[entry[0].digest] = background.submit(lambda e=entry: _load(disk, *e))  # type: ignore[misc]

    def take(self, key: Key) -> list[jax.stages.Compiled] | None:
        future = self._loading.pop(key.digest, None)
        return None if future is None or future.cancel() or future.exception() else future.result()

    def note(self, key: Key, device: jax.Device) -> None:
        if len(self._used) < MAX_PROGRAMS:
            self._used.append((key, device.platform, device.id))
            if self._used != self._stored[: len(self._used)]:
                self._stored = list(self._used)
                self._disk.store(self._key, self._stored)


journals: weakref.WeakKeyDictionary[Options, Journal] = weakref.WeakKeyDictionary()


def begin(options: Options, disk: DiskCache, key: Key) -> None:
    """`key` tells the model and the kind of call. Only the first for these options counts."""
    if options not in journals and not forks.is_forked_child:
        journals[options] = Journal(disk, key.joined("journal"), options)


def _load(disk: DiskCache, key: Key, platform: str, number: int) -> list[jax.stages.Compiled]:
    devices = [device for device in jax.devices(platform) if device.id == number]
    return deserialized(disk.load(key)[0], devices)


def deserialized(programs: Any, devices: Sequence[jax.Device]) -> list[jax.stages.Compiled]:
    load, client = serialize_executable.deserialize_and_load, devices[0].client
    return [load(code, inputs, outputs, client, devices) for code, inputs, outputs in programs]
