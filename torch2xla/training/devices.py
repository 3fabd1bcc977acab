"""What a training step adds on a device that torch cannot see, or on a mesh."""

from __future__ import annotations

import zlib
from collections import UserDict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from jax.experimental import multihost_utils
from torch import Tensor, nn

from torch2xla._compat._torch import pytree
from torch2xla.converters.dtypes import to_numpy
from torch2xla.errors import Error, explain, user_line
from torch2xla.options import Options
from torch2xla.runtime.devices import transfer
from torch2xla.runtime.devices.placement import Placement
from torch2xla.runtime.sync import fetch_before_use
from torch2xla.runtime.weights import residence
from torch2xla.runtime.weights.declaring import declare


class Residency:
    """Keeps the model's and the optimizer's tensors on the device from step to step."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        placement: Placement,
        options: Options,
    ) -> None:
        self.placement = placement
        self._model, self._optimizer, self._options = model, optimizer, options
        self._ours: set[int] = set()
        # For a caller that has checked its batch size, and may start with a short batch.
        self.trusts_batches = False
        self._pads_batches = False
        self._declare()
        if placement.spans_processes:
            _check_same_everywhere(model)

    def batch(self, arguments: Any) -> Any:
        """The call's arguments, as the program sees them."""
        rules = self.placement.rules
        if rules is None:
            return arguments
        if self.placement.spans_processes:
            arguments = pytree.tree_map_only(Tensor, self._joined, _plain(arguments))
        leaves = pytree.tree_leaves(_plain(arguments))
        if not (self._pads_batches or self.trusts_batches):
            rules.check_batch(leaf.shape for leaf in leaves if isinstance(leaf, Tensor))
        # Dynamo traces the first batch at its own size, and makes that symbolic once it changes.
        self._pads_batches = (
            self._options.new_shapes == "auto" and not self.placement.spans_processes
        )
        return arguments

    def keep(self, loss_inputs: Sequence[Any], state: Iterable[tuple[Tensor, Tensor]]) -> None:
        """`state` pairs each tensor of the optimizer's with its parameter, to be split like it."""
        for value in loss_inputs:
            is_weight = id(value) in self._ours or isinstance(value, nn.Parameter)
            if is_weight and not residence.residents(value):
                self._declare()  # its memory, or the model, has been replaced
                residence.enrol(value, "weight")
        for tensor, param in state:
            owner = residence.enrol(param, "weight")
            resident = residence.enrol(tensor, "weight")
            resident.names = owner.names if tensor.shape == param.shape else ()
            resident.may_run_ahead = owner.may_run_ahead = True

    def _declare(self) -> None:
        declare(self._model, self._options)
        fetch_before_use(self._model, self._optimizer)
        tensors = [*self._model.parameters(), *self._model.buffers()]
        self._ours = set(map(id, tensors))
        for tensor in tensors:
            if not nn.parameter.is_lazy(tensor):
                residence.enrol(tensor, "weight").may_run_ahead = True

    def _joined(self, part: Tensor) -> Tensor:
        """A tensor of the whole batch's size, whose values are on the devices alone."""
        rules = self.placement.rules
        assert rules is not None
        if part.ndim == 0 or not rules.data_axes:
            return part
        sharding = self.placement.sharding([rules.data_axes])
        ways = rules.size(rules.data_axes)
        places = sharding.addressable_devices_indices_map((ways,)).values()
        here = len({place[0].start for place in places})  # type: ignore[index]
        if len(part) % here:
            cause = f"This process's batch of {len(part)} does not divide among its {here} devices."
            raise Error(explain(cause, user_line(), f"Give each tensor a multiple of {here} rows."))
        whole = part.new_empty(len(part) * ways // here, *part.shape[1:])
        array = transfer.send(part, sharding, whole.shape)
        residence.enrol(whole, "value").hold(array, is_ahead=True)
        return whole


def _plain(arguments: Any) -> Any:
    """Opens mappings that pytrees do not, such as a tokenizer's output."""
    return pytree.tree_map_only(UserDict, lambda mapping: _plain(dict(mapping)), arguments)


def _check_same_everywhere(model: nn.Module) -> None:
    """Each process sends its own devices their part of the weights."""
    residence.fetch_weights()
    checksum = 0
    for param in model.parameters():
        checksum = zlib.crc32(to_numpy(param).reshape(-1).view(np.uint8).data, checksum)
    if len(np.unique(multihost_utils.process_allgather(np.uint32(checksum)))) > 1:
        cause = "The processes of this mesh have different weights."
        remedy = "Set one torch.manual_seed before building the model, or load one checkpoint."
        raise Error(explain(cause, user_line(), remedy))
