"""Which values are kept on a device that torch cannot see, and which copy is the newer.

A tensor's storage holds the records of its copies, so they die with it. A copy is *ahead* when
the device has a value that the tensor does not have yet, and the storage is then sealed.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from jax import Array
from torch import Tensor

from torch2xla._compat import _torch
from torch2xla.compiler.targets import forks
from torch2xla.graph.spec import describe
from torch2xla.runtime.devices import transfer
from torch2xla.runtime.weights import changes, moving

_RESIDENTS = "_torch2xla_residents"
_SEALED = (
    "This tensor's newest value is on the device that torch2xla ran on. Call torch2xla.sync(model) "
    "before using a weight, or torch2xla.sync(optimizer) before using the optimizer's state."
)

Fill = Callable[[Any, Tensor, Tensor], Any]

# Held while arrays are donated or replaced.
lock = threading.RLock()
# In the order they were made, which is the same in each process of a mesh.
ahead: weakref.WeakValueDictionary[int, Resident] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class Resident:
    """One tensor's copy, with its dimensions in memory order. A transposed view shares it."""

    def __init__(self, tensor: Tensor, order: Sequence[int], role: str) -> None:
        # "weight", "cache", or "value" for a result that only another program should need.
        self.role = role
        self.order = tuple(order)
        # For patterns in `shardings`.
        self.names: Sequence[str] = ()
        # Whether a program's write may stay on the device, since its owner will fetch it.
        self.may_run_ahead = role != "weight"
        self.array: Array | None = None
        self._place = _place(tensor, order)
        self._storage = weakref.ref(tensor.untyped_storage())
        self._serial = next(_serial_numbers)
        self._seen: tuple[int, int] | None = None
        self._watch(tensor)

    @property
    def is_ahead(self) -> bool:
        return self._serial in ahead

    def current(self, tensor: Tensor) -> Array | None:
        """The array, unless the tensor has been edited since."""
        if self.role == "weight" and _torch.version(tensor) != _torch.version(self._probe):
            self.release()  # another tensor over this memory, which counts its edits apart
            self._watch(tensor)
        # AOTAutograd counts a program's own write to a cache, so a cache's owner says when.
        is_editable = self.role == "weight" and self.array is not None and not self.is_ahead
        if is_editable and self._seen != self._read():
            self.array = None
        return self.array

    def can_run_ahead(self, tensor: Tensor, array: Array) -> bool:
        """A seal covers a whole storage, and stops neither NumPy nor another process."""
        if self.is_ahead or self.role != "weight" or not self.may_run_ahead:
            return self.may_run_ahead
        storage = tensor.untyped_storage()
        is_private = _torch.can_seal() and _torch.is_watched(storage)
        # Processes must agree on when to gather an array, and only one may have a NumPy view.
        is_split = not (array.is_fully_addressable or array.is_fully_replicated)
        return tensor.nbytes == storage.nbytes() and (is_private or is_split)

    def hold(self, array: Array, is_ahead: bool = False) -> None:
        self.array = array
        if is_ahead != self.is_ahead:
            self._set_ahead(is_ahead)
        if not is_ahead:
            self._seen = self._read()

    def fetch(self) -> None:
        storage, array = self._storage(), self.array
        if not self.is_ahead or storage is None or array is None:
            return
        forks.refuse_in_forked_child("fetch values from a device")
        _torch.unseal(storage)
        try:
            # The write that this completes has been counted in the tensor's version already.
            with _torch.neutral_dispatch():
                transfer.receive(array, self._over(storage))
        except BaseException:
            _torch.seal(storage, _SEALED)
            raise
        self.hold(array)

    def release(self) -> None:
        self.fetch()
        self.array = None

    def forget(self) -> None:
        self.array = None
        self._set_ahead(False)

    def _set_ahead(self, is_ahead: bool) -> None:
        storage = self._storage()
        assert storage is not None
        if not is_ahead:
            ahead.pop(self._serial, None)
            return _torch.unseal(storage)
        for other in getattr(storage, _RESIDENTS).values():
            if other is not self:
                other.array = None  # a view's copy
        ahead[self._serial] = self
        _torch.seal(storage, _SEALED)

    def _watch(self, tensor: Tensor) -> None:
        """The probe shares the tensor's version count, and does not keep its storage alive."""
        with torch.inference_mode(tensor.is_inference()):
            self._probe = tensor.detach()
            self._probe.data = self._probe.new_empty(0)

    def _over(self, storage: torch.UntypedStorage) -> Tensor:
        offset, shape, stride, dtype = self._place
        return torch.empty(0, dtype=dtype, device=storage.device).set_(
            storage, offset, shape, stride
        )

    def _read(self) -> tuple[int, int] | None:
        storage = self._storage() if self.role == "weight" else None
        return None if storage is None else (_torch.version(self._probe), changes.stamp(storage))


def _place(tensor: Tensor, order: Sequence[int]) -> tuple[Any, ...]:
    shape, stride = tensor.shape, tensor.stride()
    strides = tuple(stride[d] if shape[d] > 1 else 1 for d in order)
    return tensor.storage_offset(), tuple(shape[d] for d in order), strides, tensor.dtype


def residents(tensor: Any) -> dict[Any, Resident]:
    """All those of the tensor's storage."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        return {}
    return getattr(tensor.untyped_storage(), _RESIDENTS, {})


def find(tensor: Tensor, order: Sequence[int]) -> Resident | None:
    known = residents(tensor)
    if not known or tensor.is_conj() or tensor.is_neg():
        return None
    return known.get(_place(tensor, order))


def enrol(tensor: Tensor, role: str, order: Sequence[int] | None = None) -> Resident:
    """The tensor's record, which is made if there is none."""
    order = describe(tensor).dim_order if order is None else order
    known = vars(tensor.untyped_storage()).setdefault(_RESIDENTS, {})
    if (resident := known.get(place := _place(tensor, order))) is None:
        resident = known[place] = Resident(tensor, order, role)
    return resident


def enrol_weights(tensors: Sequence[Tensor]) -> list[Resident]:
    if new := [tensor for tensor in tensors if not residents(tensor)]:
        moving.make_watchable(new)
    return [enrol(tensor, "weight") for tensor in tensors]


def keep_value(tensor: Tensor, array: Array, order: Sequence[int] | None = None) -> None:
    """Makes `array` the value of a new tensor, which is filled in only if it is fetched."""
    with _torch.no_torch_function():
        enrol(tensor, "value", order).hold(array, is_ahead=True)


class _Derived:
    """A tensor that is to be filled in from another, which is still on its device."""

    role = "value"

    def __init__(self, tensor: Tensor, source: Tensor, recipe: Any, fill: Fill) -> None:
        self.source, self.recipe, self._fill = source, recipe, fill
        self._storage, self._spec = weakref.ref(tensor.untyped_storage()), describe(tensor)

    def fetch(self) -> None:
        if (storage := self._storage()) is not None:
            fetch(self.source)
            _torch.unseal(storage)
            del getattr(storage, _RESIDENTS)[_Derived]
            tensor = self.source.new_empty(0).set_(storage, 0, self._spec.shape, self._spec.stride)
            self._fill(self.recipe, self.source, tensor)

    release = fetch


def derive(tensor: Tensor, source: Tensor, recipe: Any, fill: Fill) -> Tensor:
    """Fills a new tensor in by `fill(recipe, source, tensor)`, once the source has its value."""
    if ahead and residents(source):
        storage = tensor.untyped_storage()
        setattr(storage, _RESIDENTS, {_Derived: _Derived(tensor, source, recipe, fill)})
        _torch.seal(storage, _SEALED)
    else:
        fill(recipe, source, tensor)
    return tensor


def deferred(tensor: Tensor) -> tuple[Any, Any]:
    """The source and the recipe of a tensor that `derive` has yet to fill in, or two Nones."""
    record: Any = ahead and residents(tensor).get(_Derived)
    return (record.source, record.recipe) if record else (None, None)


def keep_cache(tensors: Iterable[Tensor | None]) -> None:
    """Lets programs' writes to these stay on their device. Call `release` before using them."""
    for tensor in tensors:
        if tensor is not None and not residents(tensor):
            enrol(tensor, "cache")


def fetch(*tensors: Any) -> None:
    """Brings the tensors up to date."""
    if not ahead:
        return
    with lock:
        for tensor in tensors:
            for resident in list(residents(tensor).values()):
                resident.fetch()


def release(tensors: Iterable[Any]) -> None:
    """Brings the tensors up to date and drops their copies, so that any edit will be seen."""
    with lock:
        for tensor in tensors:
            for resident in list(residents(tensor).values()):
                resident.release()


def fetch_all(only_scalars: bool = False) -> None:
    """Brings every weight and optimizer state up to date."""
    if not ahead:
        return
    with lock:
        for _, resident in sorted(ahead.items()):
            if resident.role == "weight" and not (only_scalars and resident.order):
                resident.fetch()
