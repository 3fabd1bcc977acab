"""Tensors whose values go to a device that torch cannot see, or to a mesh."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jax import Array
from jax.sharding import Sharding
from torch import Tensor

from torch2xla._compat import _torch
from torch2xla.compiler.signature import Shardings, Signature, stored
from torch2xla.compiler.targets.placement import Placement
from torch2xla.errors import Error, explain, summary, user_line
from torch2xla.graph.spec import TensorSpec, dense_strides
from torch2xla.runtime.crossing.strides import check_matches, is_dense, spread
from torch2xla.runtime.devices import transfer
from torch2xla.runtime.weights import residence
from torch2xla.runtime.weights.residence import Resident

# A call's tensors, packed. Ahead of any call, the layout that they have in another bucket.
Inputs = Sequence[Tensor] | Shardings


def lay_out(placement: Placement, signature: Signature, inputs: Inputs) -> Shardings:
    """Decides how each input is split, by what the first call's tensors are."""
    if isinstance(inputs, Shardings):
        others = zip(inputs.inputs, signature.inputs, strict=True)
        return Shardings(
            placement, tuple(s if _divides(s, x) else placement.sharding() for s, x in others)
        )
    pairs = zip(inputs, signature.inputs, strict=True)
    return Shardings(placement, tuple(_sharding(placement, t, spec) for t, spec in pairs))


def _divides(sharding: Sharding, spec: TensorSpec) -> bool:
    try:
        sharding.shard_shape(stored(spec).shape)
    except ValueError:
        return False
    return True


def _sharding(placement: Placement, tensor: Tensor, spec: TensorSpec) -> Sharding:
    if (rules := placement.rules) is None:
        return placement.sharding()
    resident, order = _resident(tensor, spec.dim_order), spec.dim_order
    if resident is None:
        axes = rules.batch(spec.shape)
    elif resident.role == "value":
        made: Any = None if resident.array is None else resident.array.sharding
        return made if getattr(made, "mesh", None) == rules.mesh else placement.sharding()
    else:
        # The rules speak of the weight itself, and this may be its transpose.
        sizes = dict(zip(resident.order, (spec.shape[d] for d in order), strict=True))
        shape, order = [sizes[d] for d in range(spec.ndim)], resident.order
        axes = (
            rules.cache(shape) if resident.role == "cache" else rules.weight(resident.names, shape)
        )
    return placement.sharding([axes[d] for d in order])


def _resident(tensor: Tensor, order: Sequence[int]) -> Resident | None:
    """Other inputs are sent at every call, since an edit to one might not be seen."""
    if (found := residence.find(tensor, order)) is not None:
        return found
    others = residence.residents(tensor).values()
    if any(other.role == "weight" for other in others) and not (
        tensor.is_conj() or tensor.is_neg()
    ):
        return residence.enrol(tensor, "weight", order)  # a view, saved for the backward pass
    return None


class RemoteCrossing:
    lock, reuses_seed = residence.lock, True

    def __init__(self, signature: Signature, shardings: Shardings, kept: Container[int] | None):
        """The results at `kept` stay on the device, behind tensors that are not filled in.

        With None, every result and every write comes back at once.
        """
        self.signature, self._shardings = signature, shardings
        self._orders = [spec.dim_order for spec in signature.inputs]
        self._kept = [
            i in (kept or ()) and is_dense(spec) for i, spec in enumerate(signature.results)
        ]
        self._may_run_ahead = kept is not None
        self._residents: list[Resident | None] = []

    @torch.no_grad()
    def arrays(self, tensors: Sequence[Tensor]) -> list[Array]:
        self._residents = list(map(_resident, tensors, self._orders))
        return list(map(self._array, range(len(tensors)), tensors, self._residents))

    def _array(self, position: int, tensor: Tensor, resident: Resident | None) -> Array:
        sharding = self._shardings.inputs[position]
        array = None if resident is None else resident.current(tensor)
        if resident is not None and array is not None:
            if array.sharding == sharding or array.sharding.is_equivalent_to(sharding, array.ndim):
                return array
            if array.sharding.device_set == sharding.device_set:
                resident.array = transfer.move(array, sharding)
                return resident.array
        check_matches(tensor, self.signature.inputs[position])
        residence.fetch(tensor)
        array = transfer.send(tensor.permute(self._orders[position]), sharding)
        if resident is not None:
            resident.hold(array)
        return array

    def seed(self, is_random: bool) -> Array:
        seed = torch.zeros(2, dtype=torch.int32, device="cpu")
        seed = seed.random_(-(2**31), None) if is_random else seed
        return transfer.send(seed, self._shardings.placement.sharding())

    @contextmanager
    def donating(self, tensors: Sequence[Tensor]) -> Iterator[list[list[Array]]]:
        donated = [(i, r) for i in self.signature.donated if (r := self._residents[i]) is not None]
        returned: list[list[Array]] = []
        try:
            yield returned
        except BaseException as error:
            gone = [r for _, r in donated if r.array is not None and r.array.is_deleted()]
            lost = [resident for resident in gone if resident.is_ahead]
            for resident in gone:
                resident.forget()
            if isinstance(error, Exception):
                raise _failure(error, lost) from error
            raise
        # After a failed check these hold the old values, and the arrays passed in are dead.
        for i, resident in donated:
            resident.array = returned[0][i]

    def wait(self, outputs: list[Array]) -> None:
        # The inputs are copies, and each result is waited for as it is fetched. But new state
        # must not replace the old before it is known to be good.
        for output in outputs if self.signature.writes else ():
            transfer.wait(output)

    def failure_code(self, failure: Array) -> int:
        code = torch.empty((), dtype=torch.int32, device="cpu")
        _receive(failure, code)
        return int(code)

    @torch.no_grad()
    def write(self, state: Sequence[Tensor], values: list[Array]) -> None:
        for written in zip(state, self._orders, self._residents, values, strict=False):
            self._commit(*written)

    @torch.no_grad()
    def results(self, outputs: list[Array]) -> list[Tensor]:
        may_keep = not _torch.saved_tensor_hooks_active()  # such a hook would read them in PyTorch
        results = zip(self.signature.results, outputs, self._kept, strict=False)
        return [_result(spec, array, kept and may_keep) for spec, array, kept in results]

    def forget_call(self) -> None:
        self._residents = []

    def _commit(
        self, tensor: Tensor, order: Sequence[int], resident: Resident | None, array: Array
    ) -> None:
        stays = (
            self._may_run_ahead and resident is not None and resident.can_run_ahead(tensor, array)
        )
        if stays:
            torch.autograd.graph.increment_version(tensor)
        else:
            transfer.receive(array, tensor.permute(tuple(order)))
        if resident is not None:
            resident.hold(array, is_ahead=stays)


def _result(spec: TensorSpec, array: Array, is_kept: bool) -> Tensor:
    strides = spec.stride if is_dense(spec) else dense_strides(spec.shape, spec.dim_order)
    tensor = torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device=spec.device)
    if is_kept:
        residence.keep_value(tensor, array, spec.dim_order)
        return tensor
    _receive(array, tensor.permute(spec.dim_order))
    return tensor if is_dense(spec) else spread(tensor, spec)


def _receive(array: Array, into: Tensor) -> None:
    try:
        transfer.receive(array, into)
    except Exception as error:
        raise _failure(error, []) from error


def _failure(error: Exception, lost: list[Resident]) -> Error:
    cause = f"XLA failed on the device ({summary(error)})."
    if not lost:
        return Error(explain(f"{cause} No state was changed.", user_line(), ""))
    names = sorted({name for resident in lost for name in resident.names[:1]})
    cause += (
        f" {len(lost)} tensors that it was updating in place are back at their values as last "
        f"fetched: the weights or optimizer state of {', '.join(names) or 'unnamed tensors'}."
    )
    return Error(explain(cause, user_line(), "Resume from a checkpoint."))
