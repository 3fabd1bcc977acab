"""Moves a weight, once, into aligned memory of torch's own.

XLA would copy a misaligned weight at each call, and torch can watch only its own memory for
writes. But whatever else points at the old memory would no longer reach the weight. So a weight
moves only out of memory that nothing but tensors is known to hold, and those move with it.
"""

from __future__ import annotations

import ctypes
import gc
import inspect
import re
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch2xla._compat import _torch
from torch2xla.errors import explain, user_line
from torch2xla.runtime import memory

# Copying less than this at each call is not worth a warning.
_COSTLY_BYTES = 2**20
_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) r..p 0+ \S+ [1-9]", re.MULTILINE)

_lock = threading.Lock()


def wants_aligning(value: Any) -> bool:
    if type(value) is not nn.Parameter or not _is_unsettled(value):
        return False
    return _start(value) % memory.ALIGNMENT != 0


def realign(values: Sequence[Any]) -> None:
    """Moves the misaligned parameters among these."""
    _move([value for value in values if wants_aligning(value)])


def make_watchable(weights: Sequence[Tensor]) -> None:
    """A weight's storage may then be another."""
    unsettled = filter(_is_unsettled, weights)
    _move([weight for weight in unsettled if not _torch.watch_for_writes(weight.untyped_storage())])


def _is_unsettled(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and tensor.is_cpu and tensor.numel() > 0
    return is_plain and not hasattr(tensor.untyped_storage(), memory.SETTLED)


def _start(tensor: Tensor) -> int:
    return _torch.storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


def _move(tensors: Sequence[Tensor]) -> None:
    holders = _Holders(tensors)
    with _lock, _torch.neutral_dispatch():
        # A storage moves once: the parameters of a flat buffer cannot all be aligned.
        for tensor in filter(_is_unsettled, tensors):
            storage = tensor.untyped_storage()
            setattr(storage, memory.SETTLED, None)
            if storage.is_shared():
                continue
            if _torch.view_count(tensor) and not _torch.CAN_SWAP_STORAGE:
                delattr(storage, memory.SETTLED)  # it can move once its views are gone
            elif holders.are_all_tensors(tensor):
                _move_one(tensor)
            elif tensor.nbytes >= _COSTLY_BYTES:
                cause = "A weight is read whole at each call, as NumPy or other code may share it."
                remedy = "If nothing needs to, set p.data = p.data.clone() for each parameter."
                warnings.warn(explain(cause, user_line(), remedy), stacklevel=2)


def _move_one(tensor: Tensor) -> None:
    storage, has_views = tensor.untyped_storage(), _torch.view_count(tensor) > 0
    may_be_pointed_at = has_views or _torch.has_native_holders(tensor)
    padding = (_torch.storage_address(tensor) - _start(tensor)) % memory.ALIGNMENT
    other = torch.UntypedStorage(storage.nbytes() + padding, device="cpu")
    other = (other[padding:] if padding else other).copy_(storage)
    if has_views:
        _torch.swap_memory(storage, other)
    else:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.new_empty(0).set_(other, *place)
    old = other if has_views else storage
    setattr(tensor.untyped_storage(), memory.SETTLED, old if may_be_pointed_at else None)


class _Holders:
    """What can reach some weights' memory. Each search is slow, so one serves them all."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._storages = set(map(_torch.storage_id, weights))

    def are_all_tensors(self, weight: Tensor) -> bool:
        storage = weight.untyped_storage()
        if _torch.has_native_holders(weight) and not weight.requires_grad:
            return False  # DLPack, unless it is autograd
        if storage.resizable():
            return True  # torch allocated it, and NumPy has never seen it
        if not (memory.is_adopted(storage) or self._is_in_checkpoint(_start(weight))):
            return False  # it may be lent, as by torch.from_numpy
        views = _torch.view_count(weight)
        return not views or self._tensor_counts[_torch.storage_id(weight)] == views + 1

    def _is_in_checkpoint(self, address: int) -> bool:
        """Whether safetensors or torch.load mapped it. Neither hands out its mapping."""
        heads = (ctypes.string_at(f.start, 9) for f in self._private_files if address in f)
        return any(head.endswith(b"\0{") or head.startswith(b"PK\3\4") for head in heads)

    @cached_property
    def _private_files(self) -> list[range]:
        try:
            found = _PRIVATE_FILE.findall(Path("/proc/self/maps").read_bytes())
        except OSError:
            return []
        return [range(int(start, 16), int(end, 16)) for start, end in found]

    @cached_property
    def _tensor_counts(self) -> Counter[int]:
        """Of those that Python code holds. The tensor behind a NumPy view is not among them."""
        held, frame = gc.get_referents(*gc.get_objects()), inspect.currentframe()
        while frame := frame and frame.f_back:
            held.extend(frame.f_locals.values())
        plain = (x for x in held if type(x) is Tensor or type(x) is nn.Parameter)
        stored = (x for x in plain if _torch.has_storage(x))
        ours = [x for x in stored if _torch.storage_id(x) in self._storages]
        distinct = {id(x): x for x in (*ours, *map(_torch.view_base, ours))}
        return Counter(map(_torch.storage_id, distinct.values()))
