"""Calls an Executable with tensors."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jax import Array

from torch2xla import counters
from torch2xla._compat import _torch
from torch2xla.converters.context import NO_FAILURE
from torch2xla.errors import Error, explain, user_line
from torch2xla.graph.spec import TensorSpec, dense_strides
from torch2xla.lowering.walker import summary
from torch2xla.runtime.crossing import memory
from torch2xla.runtime.crossing.strides import check_matches, is_dense, spread
from torch2xla.runtime.devices.forks import Commit
from torch2xla.runtime.executable import Executable, Signature, device_bytes, stored

Tensor = torch.Tensor

# A donated array is dead until its call has stored the next one.
_donating = threading.RLock()
_DEVICE_ASSERTION = "An index or value is out of range. Set CUDA_LAUNCH_BLOCKING=1 to see which."


class Program:
    def __init__(self, executable: Executable, signature: Signature) -> None:
        self.executable, self.signature = executable, signature
        self._device = device = signature.device
        self._orders = [spec.dim_order for spec in signature.inputs]
        self._stored = [stored(spec) for spec in signature.inputs[: signature.writes]]
        self._exporters = [_exporter(spec, device) for spec in signature.results]
        self._first_kept = signature.writes
        # The addresses and strides last seen, and their arrays. Replaced whole, for other threads.
        count = len(signature.inputs) - self._first_kept
        self._kept: tuple[list[Any], list[Any], list[Any]] = ([None] * count,) * 3
        # On CUDA, exporting a result makes torch's stream wait for the whole program.
        self._waits = device.type == "cpu" or not any(spec.numel for spec in signature.results)
        # Reading the code would stall the host. As in eager, a bad index trips a device assertion.
        self._asserts_on_device = (
            device.type == "cuda"
            and not signature.writes
            and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1"
        )
        # On CUDA, one fresh import per call is what orders XLA's stream after torch's.
        self._fixed_seed = None
        if device.type == "cpu" and not executable.is_random:
            self._fixed_seed = memory.copy_in(
                torch.zeros(2, dtype=torch.int32, device=device), device
            )
        if device.type == "cpu" and signature.donated:
            _check_room(executable)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        arrays = self._read(tensors[self._first_kept :])
        if self._first_kept:
            with _donating, Commit() as commit:
                outputs = self._run_and_write(tensors[: self._first_kept], arrays, commit)
        else:
            outputs = self._finish(self.executable.compiled(*arrays, self._seed()))
        return list(map(operator.call, self._exporters, outputs))

    def _read(self, tensors: Sequence[Tensor]) -> list[Array]:
        addresses, strides = list(map(Tensor.data_ptr, tensors)), list(map(Tensor.stride, tensors))
        kept_addresses, kept_strides, arrays = self._kept
        if addresses == kept_addresses and strides == kept_strides:
            return arrays
        arrays, keep = list(arrays), list(arrays)
        for i, tensor in enumerate(tensors):
            if addresses[i] != kept_addresses[i] or strides[i] != kept_strides[i]:
                arrays[i], is_alias = self._import(tensor, self._first_kept + i)
                # A lazy conjugate has the same address as its source.
                if is_alias and not tensor.is_complex():
                    keep[i], addresses[i] = arrays[i], tensor.data_ptr()
                else:
                    keep[i] = addresses[i] = None  # type: ignore[call-overload]
        self._kept = (addresses, strides, keep)
        return arrays

    def _import(self, tensor: Tensor, position: int) -> tuple[Array, bool]:
        """The tensor's array, and whether it shares the tensor's memory."""
        check_matches(tensor, self.signature.inputs[position])
        if tensor.data_ptr() % memory.ALIGNMENT:
            memory.realign(tensor)
        in_order = tensor.detach().permute(self._orders[position])
        if memory.is_shareable(in_order, self._device):
            return memory.alias(in_order), True
        return memory.copy_in(in_order, self._device), False

    def _seed(self) -> Array:
        if self._fixed_seed is not None:
            return self._fixed_seed
        seed = torch.empty(2, dtype=torch.int32, device=self._device)
        if self.executable.is_random:
            seed.random_(-(2**31), None)
        return memory.copy_in(seed, self._device)

    def _finish(self, outputs: list[Array]) -> list[Array]:
        """Waits until the inputs may be changed or freed, and raises for a failed check."""
        counters.count("xla_calls")
        if outputs and self._waits:
            try:
                outputs[-1].block_until_ready()
            except KeyboardInterrupt:
                outputs[-1].block_until_ready()  # XLA cannot be stopped, and still reads them
                raise
        if self.executable.checks and self.executable.precheck is None:
            if self._asserts_on_device:
                is_ok = memory.to_tensor(outputs[-1], self._device) == NO_FAILURE
                _torch.assert_on_device(is_ok, _DEVICE_ASSERTION)
            else:
                self._raise_for(outputs[-1])
        return outputs

    def _raise_for(self, failure: Array) -> None:
        code = int(memory.to_tensor(failure, self._device))
        if code != NO_FAILURE:
            raise self.executable.checks[code].exception()

    def _run_and_write(
        self, state: Sequence[Tensor], others: list[Array], commit: Commit
    ) -> list[Array]:
        buffers = {
            i: buffer
            for i in self.signature.donated
            if (buffer := memory.xla_buffer(state[i], self._stored[i]))
            and state[i].stride() == self.signature.inputs[i].stride
        }
        arrays = [
            buffers[i].array if i in buffers else self._import(tensor, i)[0]
            for i, tensor in enumerate(state)
        ]
        arguments = (*arrays, *others, self._seed())
        if self.executable.precheck is not None:
            self._raise_for(self.executable.precheck(*arguments))

        commit.begin()
        returned: list[list[Array]] = []
        for buffer in buffers.values():
            buffer.holders = returned
        try:
            # No Python runs between the call and the append, so Ctrl-C cannot drop the outputs.
            returned.extend(map(partial(self.executable.compiled, *arguments[:-1]), arguments[-1:]))
            outputs = self._finish(returned[0])
        except KeyboardInterrupt:
            if returned and self._passed(returned[0]):
                self._commit(state, returned[0], buffers)  # part is already written in place
            raise
        except Exception as error:
            if not (returned and error.__class__ in {c.error for c in self.executable.checks}):
                self._report_loss(state, buffers, error)
            raise
        finally:
            for i, buffer in buffers.items():
                if returned:
                    buffer.array = returned[0][i]
                buffer.holders = []
        self._commit(state, outputs, buffers)
        return outputs[len(state) :]

    def _passed(self, outputs: list[Array]) -> bool:
        has_code = self.executable.checks and self.executable.precheck is None
        return not has_code or int(outputs[-1]) == NO_FAILURE

    def _commit(self, state: Sequence[Tensor], values: list[Array], buffers: Any) -> None:
        in_place = []
        with torch.no_grad():
            for i, tensor in enumerate(state):
                spec = self.signature.inputs[i]
                if i in buffers or (
                    i in self.signature.donated
                    and tensor.stride() == spec.stride == dense_strides(spec.shape, self._orders[i])
                    and memory.adopt(tensor, values[i])
                ):
                    in_place.append(tensor)
                else:
                    value = memory.to_tensor(values[i], self._device)
                    tensor.permute(self._orders[i]).copy_(value)
        torch.autograd.graph.increment_version(in_place)

    def _report_loss(self, state: Sequence[Tensor], buffers: Any, error: Exception) -> None:
        lost = [i for i, buffer in buffers.items() if buffer.array.is_deleted()]
        if not lost:
            return
        for i in lost:
            memory.abandon(state[i])
        shapes = ", ".join(str(list(state[i].shape)) for i in lost)
        cause = (
            f"XLA failed while updating state in place ({summary(error)}). "
            f"{len(lost)} tensors lost their values and now hold zeros: {shapes}."
        )
        raise Error(explain(cause, user_line(), "Load them from a checkpoint.")) from error


def _check_room(executable: Executable) -> None:
    """XLA gives up donated state before it allocates, so a refusal has to come sooner."""
    sizes = device_bytes(executable.compiled)
    needed = sizes["new outputs"] + sizes["temporaries"]
    try:
        np.empty(needed, np.uint8)
    except MemoryError:
        cause = f"Out of memory: this program needs {needed / 2**30:.1f} GiB. No state was changed."
        raise Error(explain(cause, user_line(), "Use a smaller batch.")) from None


def _exporter(spec: TensorSpec, device: torch.device) -> Callable[[Array], Tensor]:
    """Turns an array in the spec's memory order into a tensor with eager's strides."""
    dense = dense_strides(spec.shape, spec.dim_order)
    is_spread, is_elsewhere = not is_dense(spec), spec.device != device

    def export(array: Array) -> Tensor:
        tensor = memory.to_tensor(array, device)
        if is_elsewhere:
            tensor = tensor.to(spec.device)
        if is_spread:
            return spread(tensor.as_strided(spec.shape, dense), spec)
        if tensor.stride() != spec.stride or tensor.shape != spec.shape:
            tensor.as_strided_(spec.shape, spec.stride)  # in place, so that it is not a view
        return tensor

    return export
