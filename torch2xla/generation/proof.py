"""Proves from a graph, traced with a symbol for each padded size, that padding changes nothing.

An op outside transformers' own code has to treat each entry along a padded axis by itself, and must
not read the axis's size, nor the mask. Each attention over a padded axis has to get the mask.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.compiler.passes.padding.layouts import quotient
from torch2xla.generation.evidence import TORCH, TRANSFORMERS_AND_OURS
from torch2xla.graph.facts import facts
from torch2xla.graph.ops import arguments, is_getitem, op_name
from torch2xla.graph.spec import ScalarSpec, spec_of, tensor_specs
from torch2xla.graph.symbols import free_symbols

Symbols = set[sympy.Symbol]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Besides torch's pointwise ops. `size` is a shape to broadcast to or to fill.
_BY_ITSELF = _names("""
    alias detach clone _to_copy copy copy_ fill lift_fresh_copy permute transpose t unsqueeze
    squeeze expand embedding native_dropout native_layer_norm _fused_rms_norm gelu silu softplus
    empty zeros ones full new_empty new_zeros new_ones new_full empty_like zeros_like ones_like
    full_like rand randn rand_like randn_like bernoulli masked_fill
""")
_RESHAPES = _names("view _unsafe_view reshape")
_ALONG_DIM = _names("""
    cat stack select slice select_scatter slice_scatter split split_with_sizes unbind flip gather
    index_select index_add index_copy index_fill scatter scatter_add sum mean amax amin max min var
    var_mean std argmax argmin any all logsumexp linalg_vector_norm cumsum topk sort _softmax
    _safe_softmax _log_softmax glu
""")
# For each product, the argument whose last dimension it sums over.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "_int_mm", "_weight_int8pack_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm"), 1),
}
_FRAME = re.compile(r'^\s*File "(.*)", line', re.MULTILINE)


def sizes_seen(
    graph: fx.Graph, masks: Iterable[fx.Node], foreign: Collection[str]
) -> Iterator[tuple[fx.Node, Symbols]]:
    """The ops whose results may depend on padding, each with the sizes that it would see.

    `foreign` has the names of torch's layers that transformers did not put there.
    """
    masked = set(masks)
    for node in graph.nodes:
        if node.op != "call_function" or isinstance(spec_of(node), ScalarSpec):
            continue
        name = op_name(node.target).split(".")[1]
        has_mask = not masked.isdisjoint(node.all_input_nodes)
        is_attention = "attention" in name
        if has_mask and not is_attention and name not in _PRODUCTS and not _scales(node, masked):
            masked.add(node)
        if is_getitem(node):
            continue
        if not _is_transformers_own(node, foreign):
            yield node, _all_sizes(node) if has_mask else _seen_by(node, name)
        elif is_attention and not has_mask:
            yield node, free_symbols([_shape(node.args[1])[-2]])
        elif "softmax" in name and not has_mask:
            yield node, _seen_by(node, name)


def _scales(node: fx.Node, masked: set[fx.Node]) -> bool:
    """A tensor times the mask is that tensor with entries zeroed, and no mask itself."""
    others = (n for n in node.all_input_nodes if n not in masked)
    is_product = node.target is torch.ops.aten.mul.Tensor and spec_of(node).dtype.is_floating_point
    return is_product and any(getattr(spec_of(n), "ndim", 0) for n in others)


def _is_transformers_own(node: fx.Node, foreign: Collection[str]) -> bool:
    _, trace, path = facts(node).origin
    files = [file for file in _FRAME.findall(trace or "") if not file.startswith(TORCH)]
    is_own = bool(files) and files[-1].startswith(TRANSFORMERS_AND_OURS)
    # Dynamo leaves the frames of torch's layers out.
    return is_own and not (path and any(f".{name}".endswith(f".{path}") for name in foreign))


def _shape(node: Any) -> tuple[Any, ...]:
    return spec_of(node).shape


def _numbers(values: Any) -> Symbols:
    nodes: list[fx.Node] = []
    fx.node.map_arg(values, nodes.append)
    return free_symbols(s.expr for s in map(spec_of, nodes) if isinstance(s, ScalarSpec))


def _all_sizes(node: fx.Node) -> Symbols:
    specs = tensor_specs([spec_of(n) for n in (node, *node.all_input_nodes)])
    return free_symbols(n for spec in specs for n in spec.shape) | _numbers(node.all_input_nodes)


def _seen_by(node: fx.Node, name: str) -> Symbols:
    if not isinstance(node.target, _torch.OpOverload) or node.target.namespace != "aten":
        return _all_sizes(node)
    named = arguments(node)
    if name == "slice" and _takes_all(named):
        return set()
    read = _numbers([value for key, value in named.items() if key not in ("size", "shape")])
    if name in _BY_ITSELF or torch.Tag.pointwise in node.target.tags:
        return read
    if name in _RESHAPES:
        return _moved_by_reshape(_shape(node.args[0]), _shape(node))
    if name in _PRODUCTS:
        return read | free_symbols(_shape(node.args[_PRODUCTS[name]])[-1:])
    if name in ("index", "index_put"):
        pairs = zip(_shape(node.args[0]), named["indices"], strict=False)
        if all(i is None or spec_of(i).dtype != torch.bool for i in named["indices"]):
            return free_symbols(size for size, index in pairs if index is not None)
    dims = named.get("dim", named.get("dims"))
    if name not in _ALONG_DIM or dims is None or dims == []:
        return _all_sizes(node)
    if name == "stack":
        return read
    operands = list(tensor_specs([spec_of(n) for n in node.all_input_nodes]))
    shapes = [spec.shape for spec in operands if spec.ndim == operands[0].ndim > 0]
    dims = [dims] if isinstance(dims, int) else dims
    return read | free_symbols(shape[dim] for shape in shapes for dim in dims)


def _takes_all(named: dict[str, Any]) -> bool:
    end = named["end"]
    is_size = isinstance(end, fx.Node) and spec_of(end).expr == _shape(named["self"])[named["dim"]]
    is_open = end is None or (isinstance(end, int) and end >= 2**62)
    return named["start"] in (None, 0) and named["step"] == 1 and (is_size or is_open)


def _moved_by_reshape(*shapes: tuple[Any, ...]) -> Symbols:
    """None, if both shapes only group one list of factors differently."""
    cuts = itertools.product(*(itertools.accumulate(shape, operator.mul) for shape in shapes))
    return free_symbols(
        n for a, b in cuts if not (quotient(a, b) or quotient(b, a)) for n in (a, b)
    )
