"""Every copy between torch and a device that it cannot see."""

from __future__ import annotations

import time
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from torch2xla.compiler.targets import jax_settings
from torch2xla.converters.dtypes import to_numpy

_POLL_SECONDS = 2e-4


def send(tensor: torch.Tensor, sharding: Sharding, whole_shape: Any = None) -> Array:
    """With `whole_shape`, the tensor is only this process's part."""
    data = to_numpy(tensor)  # a copy, since the transfer reads it later and a CPU device keeps it
    with jax_settings.for_transfers():
        if whole_shape is not None:
            return jax.make_array_from_process_local_data(sharding, data, tuple(whole_shape))
        if sharding.is_fully_addressable:
            return jax.device_put(data, sharding)
        return jax.make_array_from_callback(data.shape, sharding, data.__getitem__)


def move(array: Array, sharding: Sharding) -> Array:
    with jax_settings.for_transfers():
        return jax.device_put(array, sharding)


def wait(array: Array) -> None:
    """Raises as soon as any local shard has failed.

    When another process dies, only its neighbours notice, and the other devices wait for them.
    """
    pending = [] if array.is_fully_addressable else [s.data for s in array.addressable_shards]
    while len(pending) > 1:
        ready = next((i for i, shard in enumerate(pending) if shard.is_ready()), None)
        if ready is None:
            time.sleep(_POLL_SECONDS)
        else:
            pending.pop(ready).block_until_ready()
    array.block_until_ready()


def receive(array: Array, into: torch.Tensor) -> None:
    """If the array is split among processes, all of them must call this."""
    if into.numel() == 0:
        return
    with jax_settings.for_transfers():
        if not (array.is_fully_addressable or array.is_fully_replicated):
            split: Any = array.sharding
            array = jax.jit(_same, out_shardings=NamedSharding(split.mesh, PartitionSpec()))(array)
        wait(array)
        # An array keeps its host copy for life, so that is asked of a twin that is soon dropped.
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
        data = np.array(jax.device_get(array), order="C").reshape(-1)
    into.copy_(torch.from_numpy(data.view(np.uint8)).view(into.dtype).view(into.shape))


def _same(array: Array) -> Array:
    return array
