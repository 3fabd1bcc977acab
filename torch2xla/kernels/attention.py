"""Scaled dot-product attention, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jax import Array, lax
from torch import fx

from torch2xla.converters import Context
from torch2xla.converters.results import Results, as_results
from torch2xla.graph.ops import arguments
from torch2xla.graph.spec import dense_strides, spec_of
from torch2xla.kernels.calls import Call, Extent, kernel
from torch2xla.kernels.endings import Ending
from torch2xla.kernels.nodes import are_floats, extents_of, unfilled

aten = torch.ops.aten

FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
# As in attention.h.
MAX_WIDTH = 512


class Heads(NamedTuple):
    """An array of (batch, head, position, feature), with eager's order in memory."""

    value: Any
    order: Sequence[int]
    # The dimensions along which it repeats.
    repeated: Sequence[int]

    @classmethod
    def of(cls, node: fx.Node) -> Heads:
        spec = spec_of(node)
        missing = 4 - spec.ndim
        order = [*range(missing), *(missing + dim for dim in spec.dim_order)]
        repeated = [missing + dim for dim in range(spec.ndim - 1) if spec.stride[dim] == 0]
        return cls(node, [*(dim for dim in order if dim != 3), 3], repeated)

    def add_to(self, call: Call) -> None:
        x = lax.expand_dims(self.value, range(4 - self.value.ndim))
        x = lax.slice(x, [0] * 4, [1 if d in self.repeated else n for d, n in enumerate(x.shape)])
        call.add_input(lax.transpose(x, self.order))
        strides = dense_strides(x.shape, self.order)
        call.add(*(stride * (size > 1) for size, stride in zip(x.shape[:3], strides, strict=False)))


class Attention(NamedTuple):
    query: Heads
    key: Heads
    value: Heads
    mask: Heads | None
    # The real batch items, queries and keys.
    batch: Extent
    queries: Any
    keys: Any
    is_causal: bool
    scale: float

    def call(self, name: str, products: int) -> Call:
        _, heads, queries, width = self.query.value.shape
        call = Call(name, products * self.query.value.size * self.key.value.shape[2])
        call.add_extent(self.batch)
        call.add(heads, self.key.value.shape[1])
        for stored, real in ((queries, self.queries), (self.key.value.shape[2], self.keys)):
            call.add(stored)
            call.add_size(real)
        call.add(width, self.is_causal)
        call.add_real(self.scale)
        for operand in (self.query, self.key, self.value):
            operand.add_to(call)
        call.add(self.mask is not None)
        if self.mask is not None:
            self.mask.add_to(call)
        return call


def _add_result(call: Call, spec: Any) -> None:
    batch, heads, length, width = spec.shape
    Ending((batch, length, heads * width), spec.dtype).add_to(call)


def _by_head(rows: Array, spec: Any) -> Array:
    batch, heads, length, width = spec.shape
    return rows.reshape(batch, length, heads, width).swapaxes(1, 2)


@kernel
def fused_attention(ctx: Context, attention: Attention) -> Results:
    call, spec = attention.call("attention", 2), spec_of(ctx.node)[0]
    _add_result(call, spec)
    call.add_output(spec.shape[:3], np.float32)
    rows, logs = call.run()
    return as_results(ctx, [_by_head(rows, spec), logs])


@kernel
def fused_attention_backward(
    ctx: Context, attention: Attention, gradient: Heads, output: Heads, logs: Array
) -> list[Array]:
    call, specs = attention.call("attention_backward", 5), spec_of(ctx.node)
    gradient.add_to(call)
    output.add_to(call)
    call.inputs.append(logs)
    for spec in specs:
        _add_result(call, spec)
    return list(map(_by_head, call.run(), specs))


def choose(node: fx.Node) -> None:
    named = arguments(node)
    operands, mask = [named[name] for name in ("query", "key", "value")], named["attn_mask"]
    if not are_floats(*operands, *filter(None, [mask])) or not _suits(node, operands, mask):
        return
    (batch, _, queries, width), keys = spec_of(operands[0]).shape, spec_of(operands[1]).shape[2]

    def real_part(x: fx.Node) -> Heads:
        return Heads.of(unfilled(x, [2], None)[0])

    told, real_keys = extents_of(node), unfilled(operands[1], [2])[1].get(2, Extent.whole(keys))
    rank = mask and spec_of(mask).ndim
    query, key, value = map(real_part, operands)
    attention = Attention(
        query,
        key,
        value,
        mask and Heads.of(unfilled(mask, [rank - 2, rank - 1], None)[0]),
        told.get(0, Extent.whole(batch)),
        told.get(2, Extent.whole(queries)).real[0],
        real_keys.real[0],
        named["is_causal"],
        width**-0.5 if named["scale"] is None else named["scale"],
    )
    if node.target is FORWARD:
        node.target, node.args = fused_attention, (attention,)
    else:
        saved = real_part(named["grad_out"]), real_part(named["out"])
        logs = unfilled(named["logsumexp"], [2], None)[0]
        node.target, node.args = fused_attention_backward, (attention, *saved, logs)
    node.kwargs = {}


def _suits(node: fx.Node, operands: Sequence[fx.Node], mask: fx.Node | None) -> bool:
    named, (query, key, value) = arguments(node), (spec_of(x).shape for x in operands)
    if node.target is BACKWARD and spec_of(named["logsumexp"]).dtype != torch.float32:
        return False
    is_usual = key == value and query[::3] == key[::3] and query[1] % key[1] == 0
    has_columns = mask is None or spec_of(mask).shape[-1:] == key[2:3]
    is_fixed = not isinstance(named["scale"], fx.Node) and not named["dropout_p"]
    return is_usual and has_columns and is_fixed and query[3] <= MAX_WIDTH
