"""Tells when a weight's memory has changed.

Version counts miss many writes: a fused optimizer's, batch norm's to its running statistics, and
any through `.data` or NumPy. A stamp is a checksum of the bytes, which is worked out again only
after something has asked for the memory in order to write.
"""

from __future__ import annotations

import zlib

import torch

from torch2xla._compat import _torch

_STAMP = "_torch2xla_stamp"


def stamp(storage: torch.UntypedStorage, tensor: torch.Tensor | None = None) -> int:
    """Differs from an earlier stamp if the storage's bytes do. A `tensor` on it saves time."""
    known = getattr(storage, _STAMP, None)
    if known is not None and _torch.is_watched(storage, tensor):
        return known
    with _torch.neutral_dispatch():
        whole = _torch.bytes_of(storage)
        checksum = 0
        for part in whole.split(2**26):
            checksum = zlib.crc32(part.to("cpu", copy=True).numpy().data, checksum)
        setattr(storage, _STAMP, checksum)
        _torch.watch_for_writes(storage)
    return checksum
