"""The folder of compiled programs. It is disposable: any trouble with it is a miss."""

from __future__ import annotations

import hashlib
import logging
import os
import pickle
import stat
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jaxlib
import torch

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
        root = Path(root).expanduser().absolute()  # type: ignore[arg-type]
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

    def load(self, key: str) -> Any:
        """What was stored under the key, or None."""
        path = self.entries / key
        try:
            data = path.read_bytes() if _is_private(path.stat()) else b""
        except OSError:
            return None
        checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(key.encode() + payload).digest():
            log.info("Ignoring the damaged cache entry %s", path)
            return None
        with suppress(OSError):
            path.touch()  # eviction goes by age
        return pickle.loads(payload)

    def store(self, key: str, value: Any) -> None:
        payload = pickle.dumps(value)
        try:
            with tempfile.TemporaryDirectory(dir=self.entries) as scratch:
                draft = Path(scratch, key)
                draft.touch(mode=0o600)
                draft.write_bytes(hashlib.sha256(key.encode() + payload).digest() + payload)
                draft.replace(self.entries / key)
            self._evict()
        except OSError as error:
            log.warning("Could not write to the compile cache: %s", error)

    @contextmanager
    def folder(self, key: str) -> Iterator[Path | None]:
        """An entry as a scratch folder, for torch's own cache, which checks and bounds nothing."""
        files = self.load(key) or {}
        with ExitStack() as stack:
            try:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                for name, data in files.items():
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / name).write_bytes(data)
                usable = True
            except OSError as error:
                log.warning("Could not unpack from the compile cache: %s", error)
                usable = False
            yield scratch if usable else None
            paths = [path for path in scratch.rglob("*") if path.is_file()] if usable else []
            now = {str(path.relative_to(scratch)): path.read_bytes() for path in paths}
            if now and now != files:
                self.store(key, now)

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
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def cache_key(*parts: Any) -> str:
    """A digest of the parts' reprs, and of all else that a compiled program depends on."""
    settings = os.environ.get("XLA_FLAGS"), torch.get_default_dtype()
    return hashlib.sha256(repr((_installation(), settings, parts)).encode()).hexdigest()


def tracing_switches() -> list[Any]:
    """The global settings that decide which aten ops a call becomes."""
    cuda = torch.backends.cuda
    return [
        *((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        *(torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
        torch.are_deterministic_algorithms_enabled(),
    ]


@cache
def _installation() -> str:
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    # rglob does not follow the link that `converters` is in a checkout.
    for path in sorted({*package.rglob("*.py"), *(package / "converters").rglob("*.py")}):
        digest.update(path.read_bytes())
    versions = torch.__version__, jax.__version__, jaxlib.__version__
    processor = sorted(torch.cpu.get_capabilities().items())
    return repr((digest.hexdigest(), versions, processor))
