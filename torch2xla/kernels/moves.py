"""Copies that XLA does badly on a CPU: transposes, and reading or writing bfloat16 by index."""

from __future__ import annotations

import math

import numpy as np
import torch
from jax import Array
from torch import fx

from torch2xla.converters import Context
from torch2xla.converters.dtypes import cast
from torch2xla.converters.indexing.advanced import OUT_OF_RANGE, checked, out_of_bounds
from torch2xla.graph.spec import spec_of
from torch2xla.kernels.calls import Call, kernel
from torch2xla.kernels.endings import Ending
from torch2xla.kernels.nodes import are_floats

aten = torch.ops.aten

OPS = (aten.embedding.default, aten.index_copy.default)


def transposed(x: Array, dtype: torch.dtype) -> Array:
    """Of each matrix in a batch."""
    batch, rows, columns = x.shape
    if 1 in (rows, columns):
        return x.mT
    call, ending = Call("transposition"), Ending((batch, columns, rows), dtype)
    call.add_matrix(x)
    call.add(batch)
    ending.add_to(call)
    return ending.result(*call.run())


def _slices(ctx: Context, table: Array, dim: int, index: Array, values: Array | None) -> Array:
    call, before, after = Call("slices"), table.shape[:dim], table.shape[dim + 1 :]
    call.add(values is not None, math.prod(before), table.shape[dim], index.size)
    call.add(math.prod(after) * table.dtype.itemsize)
    call.inputs += [table if values is None else values, cast(index, np.int64)]
    call.add_output(ctx.out.shape, table.dtype)
    if values is not None:
        call.write_over(table)
    return call.run()[0]


@kernel
def read_rows(ctx: Context, table: Array, ids: Array) -> Array:
    return _slices(ctx, table, 0, checked(ctx, ids, len(table), OUT_OF_RANGE), None)


@kernel
def write_slices(ctx: Context, table: Array, dim: int, index: Array, values: Array) -> Array:
    size = table.shape[dim]
    index = checked(ctx, index, size, f"index_copy_(): {out_of_bounds(dim, size)}")
    return _slices(ctx, table, dim, index, values)


def choose(node: fx.Node) -> None:
    table = spec_of(node.all_input_nodes[0])
    if not are_floats(node) or table.dtype != torch.bfloat16 or not table.numel or node.kwargs:
        return
    if node.target is aten.embedding.default:
        node.target, node.args = read_rows, node.args[:2]
    elif table.ndim and table.is_contiguous:
        x, dim, *rest = node.args
        node.target, node.args = write_slices, (x, dim % table.ndim, *rest)  # type: ignore[operator]
