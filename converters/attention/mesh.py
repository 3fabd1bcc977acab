"""Runs a kernel, which XLA's partitioner cannot split, on each device's share of a mesh."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from torch2xla.converters.context import Target


def on_each_device(
    target: Target, kernel: Callable[..., Any], key: Array, arrays: Sequence[Array | None]
) -> Any:
    """The arrays and results start with a batch and heads. Each is split if the key's divides."""
    if not target.sharded:
        return kernel(*arrays)
    sizes = dict(target.mesh)
    head_axes = tuple(name for name in sizes if name not in target.batch_axes)
    splits = [
        axes if axes and size > 1 and size % math.prod(map(sizes.__getitem__, axes)) == 0 else None
        for size, axes in zip(key.shape, (target.batch_axes, head_axes), strict=False)
    ]

    def spec(x: Array) -> PartitionSpec:
        return PartitionSpec(*(s if n > 1 else None for s, n in zip(splits, x.shape, strict=False)))

    return jax.shard_map(
        kernel,
        mesh=AbstractMesh(tuple(sizes.values()), tuple(sizes)),
        in_specs=jax.tree.map(spec, tuple(arrays)),
        out_specs=PartitionSpec(*splits),
        check_vma=False,
    )(*arrays)
