"""Calls an Executable on a device that torch cannot see, or on a mesh."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from jax import Array
from jax.sharding import Sharding
from torch import Tensor

from torch2xla import counters
from torch2xla._compat import _torch
from torch2xla.converters.context import NO_FAILURE
from torch2xla.errors import Error, explain, user_line
from torch2xla.graph.spec import TensorSpec, dense_strides
from torch2xla.lowering.walker import summary
from torch2xla.runtime.crossing.strides import check_matches, is_dense, spread
from torch2xla.runtime.devices import transfer
from torch2xla.runtime.devices.forks import Commit
from torch2xla.runtime.devices.placement import Placement
from torch2xla.runtime.executable import Executable, Layout, Signature
from torch2xla.runtime.weights import residence
from torch2xla.runtime.weights.residence import Resident


def lay_out(placement: Placement, signature: Signature, tensors: Sequence[Tensor]) -> Layout:
    """Decides how each input is split, by what the first call's tensors are."""
    pairs = zip(tensors, signature.inputs, strict=True)
    return Layout(placement, tuple(_sharding(placement, t, spec) for t, spec in pairs))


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


class RemoteProgram:
    def __init__(
        self,
        executable: Executable,
        signature: Signature,
        layout: Layout,
        kept: Container[int] | None,
    ) -> None:
        """The results at `kept` stay on the device, behind tensors that are not filled in.

        With None, every result and every write comes back at once.
        """
        self.executable, self.signature, self.layout = executable, signature, layout
        self._orders = [spec.dim_order for spec in signature.inputs]
        self._kept = [
            i in (kept or ()) and is_dense(spec) for i, spec in enumerate(signature.results)
        ]
        self._may_run_ahead = kept is not None
        self._fixed_seed: Array | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        writes = self.signature.writes
        with residence.lock, Commit() as commit, torch.no_grad():
            residents = list(map(_resident, tensors, self._orders))
            arrays = [
                self._array(i, *pair) for i, pair in enumerate(zip(tensors, residents, strict=True))
            ]
            arrays.append(self._seed())
            if self.executable.precheck is not None:
                self._raise_for(self.executable.precheck(*arrays))
            commit.begin()
            outputs = self._run(arrays, residents)
            if self.executable.checks and self.executable.precheck is None:
                self._raise_for(outputs[-1])
            for i in range(writes):
                self._commit(tensors[i], self._orders[i], residents[i], outputs[i])
            # Such a hook would read a saved activation in PyTorch.
            may_keep = not _torch.saved_tensor_hooks_active()
            results = zip(self.signature.results, outputs[writes:], self._kept, strict=False)
            return [_result(spec, array, kept and may_keep) for spec, array, kept in results]

    def _array(self, position: int, tensor: Tensor, resident: Resident | None) -> Array:
        sharding = self.layout.inputs[position]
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

    def _seed(self) -> Array:
        if self._fixed_seed is not None:
            return self._fixed_seed
        seed = torch.zeros(2, dtype=torch.int32, device="cpu")
        if self.executable.is_random:
            return transfer.send(seed.random_(-(2**31), None), self.layout.placement.sharding())
        self._fixed_seed = transfer.send(seed, self.layout.placement.sharding())
        return self._fixed_seed

    def _run(self, arrays: list[Array], residents: list[Resident | None]) -> list[Array]:
        donated = [(i, r) for i in self.signature.donated if (r := residents[i]) is not None]
        try:
            outputs = self.executable.compiled(*arrays)
            for output in outputs:
                transfer.wait(output)
        except BaseException as error:
            gone = [resident for i, resident in donated if arrays[i].is_deleted()]
            lost = [resident for resident in gone if resident.is_ahead]
            for resident in gone:
                resident.forget()
            if isinstance(error, Exception):
                raise _failure(error, lost) from error
            raise
        counters.count("xla_calls")
        # After a failed check these hold the old values, and the arrays passed in are dead.
        for i, resident in donated:
            resident.array = outputs[i]
        return outputs

    def _raise_for(self, failure: Array) -> None:
        code = torch.empty((), dtype=torch.int32, device="cpu")
        try:
            transfer.receive(failure, code)
        except Exception as error:
            raise _failure(error, []) from error
        if int(code) != NO_FAILURE:
            raise self.executable.checks[int(code)].exception()

    def _commit(
        self, tensor: Tensor, order: Sequence[int], resident: Resident | None, array: Array
    ) -> None:
        stays = self._may_run_ahead and resident is not None and resident.may_run_ahead
        if stays:
            siblings = [
                other for other in residence.residents(tensor).values() if other is not resident
            ]
            # Weights in one flat buffer share a version count, so each write looks like an edit.
            stays = not any(other.may_run_ahead for other in siblings)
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
        with _torch.no_torch_function():
            residence.enrol(tensor, "value", spec.dim_order).hold(array, is_ahead=True)
        return tensor
    transfer.receive(array, tensor.permute(spec.dim_order))
    return tensor if is_dense(spec) else spread(tensor, spec)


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
