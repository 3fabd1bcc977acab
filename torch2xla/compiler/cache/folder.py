"""The folder of compiled programs. It is disposable: any trouble with it is a miss."""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import stat
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch2xla.compiler.cache.key import Key
from torch2xla.graph import serialize
from torch2xla.options import Options

log = logging.getLogger(__name__)

MAX_BYTES = 2 * 2**30
_CHECKSUM_BYTES = 32


class DiskCache:
    def __init__(self, root: Path) -> None:
        # Eviction deletes files, so it keeps to a folder of our own inside the user's.
        self.entries = root / "xla-programs"

    @classmethod
    def open(cls, options: Options) -> DiskCache | None:
        if options.cache_dir is False:
            return None
        root = default_folder() if options.cache_dir in (None, True) else options.cache_dir
        root = Path(os.path.expanduser(root)).absolute()  # type: ignore[arg-type]
        disk = cls(root)
        try:
            for folder in (root, disk.entries):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if not _is_private(folder.stat()):
                    warnings.warn(
                        f"The compile cache {folder} is not used: others can write to it, and its "
                        "entries are code. Run `chmod go-w` on it, or pass another cache_dir.",
                        stacklevel=2,
                    )
                    return None
        except OSError as error:
            log.warning("The compile cache %s is not used: %s", root, error)
            return None
        return disk

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps out other processes that ask the same, unless the folder is read-only."""
        with ExitStack() as stack:
            with suppress(OSError):
                lock = stack.enter_context(self.entries.with_suffix(".lock").open("a"))
                fcntl.lockf(lock, fcntl.LOCK_EX)  # unlike flock's, a forked child does not keep it
            yield

    def has(self, key: Key) -> bool:
        return os.path.exists(self.entries / key.digest)

    def load(self, key: Key) -> Any:
        """What was stored under the key, or None."""
        path = self.entries / key.digest
        try:
            data = path.read_bytes() if _is_private(path.stat()) else b""
        except OSError:
            return None
        checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(key.digest.encode() + payload).digest():
            log.info("Ignoring the damaged cache entry %s", path)
            return None
        with suppress(OSError):
            path.touch()  # eviction goes by age
        return serialize.loads(payload, key.lines)

    def store(self, key: Key, value: Any) -> None:
        payload = serialize.dumps(value, key.lines)
        try:
            with tempfile.TemporaryDirectory(dir=self.entries) as scratch:
                draft = Path(scratch, key.digest)
                draft.touch(mode=0o600)
                draft.write_bytes(hashlib.sha256(key.digest.encode() + payload).digest() + payload)
                draft.replace(self.entries / key.digest)
            self._evict()
        except OSError as error:
            log.warning("Could not write to the compile cache: %s", error)

    def _evict(self) -> None:
        entries = []
        for path in self.entries.rglob("*"):
            with suppress(FileNotFoundError):  # another process may be evicting too
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    entries.append((status.st_mtime, status.st_size, path))
        excess = sum(size for _, size, _ in entries) - MAX_BYTES
        for _, size, path in sorted(entries):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= size


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch2xla")


def _is_private(status: os.stat_result) -> bool:
    """Root, who builds container images, could change any of our code anyway."""
    is_trusted = status.st_uid in (os.getuid(), 0)
    return is_trusted and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
