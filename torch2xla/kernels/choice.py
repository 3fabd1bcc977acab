"""The pass that hands nodes of a specialised graph to kernels. The rest keep their converters."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch
from torch import fx

from torch2xla.graph import padded_ops
from torch2xla.graph.editing import copy_of, remove_unused
from torch2xla.kernels import attention, convolution, normalization, products
from torch2xla.kernels.library import Features
from torch2xla.kernels.nodes import RESHAPES, is_call

aten = torch.ops.aten

# The ops that have a kernel, or may be decomposed into one that has.
_CANDIDATES = re.compile(r"mm[._]|attention|convolution|(layer|rms)_norm|rsqrt|encoder_layer")
# What a kernel may leave without a reader. None of these checks its input.
_BYPASSED = (
    *(*RESHAPES, padded_ops.filled, aten.t.default, aten._to_copy.default, aten.mean.dim),
    *(aten.pow.Tensor_Scalar, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor),
)


def may_use_kernels(op_names: Iterable[str]) -> bool:
    """If not, a program need not wait for the library."""
    return any(map(_CANDIDATES.search, op_names))


def with_kernels(graph: fx.Graph, features: Features) -> fx.Graph:
    graph, product = copy_of(graph), None
    # An ending takes nodes that come later out of the graph, and this loop skips them.
    for node in graph.nodes:
        if is_call(node, *products.OPS):
            product = products.choose(node, features, product)
        elif is_call(node, aten._weight_int4pack_mm_for_cpu.default):
            products.choose_nibbles(node, features)
        elif is_call(node, attention.FORWARD, attention.BACKWARD):
            attention.choose(node)
        elif is_call(node, aten.convolution.default, aten._convolution.default):
            convolution.choose(node)
        elif is_call(node, aten.convolution_backward.default):
            convolution.choose_backward(node)
        elif is_call(node, *normalization.OPS):
            normalization.choose(node)
        elif is_call(node, aten.rsqrt.default):
            normalization.choose_written_out(node)
    remove_unused(graph, {node for node in graph.nodes if is_call(node, *_BYPASSED)})
    return graph
