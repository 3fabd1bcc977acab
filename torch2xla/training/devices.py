"""What a training step adds on a device that torch cannot see, or on a mesh."""

from __future__ import annotations

import zlib
from collections import UserDict
from typing import Any

import numpy as np
import torch
from jax.experimental import multihost_utils
from torch import Tensor, nn

from torch2xla._compat._torch import pytree
from torch2xla.compiler.targets.placement import Placement
from torch2xla.converters.dtypes import to_numpy
from torch2xla.errors import Error, explain, user_line
from torch2xla.options import Options
from torch2xla.runtime import weights
from torch2xla.runtime.devices import transfer


class Residency:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        placement: Placement,
        options: Options,
    ) -> None:
        self.placement = placement
        self.trained, self._options = weights.Trained(model, optimizer, options), options
        # For a caller that has checked its batch size, and may start with a short batch.
        self.trusts_batches = False
        self._pads_batches = False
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
        weights.keep_value(whole, array)
        return whole


def _plain(arguments: Any) -> Any:
    """Opens mappings that pytrees do not, such as a tokenizer's output."""
    return pytree.tree_map_only(UserDict, lambda mapping: _plain(dict(mapping)), arguments)


def _check_same_everywhere(model: nn.Module) -> None:
    """Each process sends its own devices their part of the weights."""
    weights.fetch_all()
    checksum = 0
    for param in model.parameters():
        checksum = zlib.crc32(to_numpy(param).reshape(-1).view(np.uint8).data, checksum)
    if len(np.unique(multihost_utils.process_allgather(np.uint32(checksum)))) > 1:
        cause = "The processes of this mesh have different weights."
        remedy = "Set one torch.manual_seed before building the model, or load one checkpoint."
        raise Error(explain(cause, user_line(), remedy))
