"""Ops that read or write at positions that a tensor gives. No index of junk is checked or used."""

from __future__ import annotations

from typing import Any

import torch

from torch2xla.compiler.passes.padding.draft import NOWHERE, Value
from torch2xla.compiler.passes.padding.layouts import Dim, merged
from torch2xla.compiler.passes.padding.site import NoRule, Site, rule
from torch2xla.graph import padded_ops as ops


def _for_reading(site: Site, index: Value, x: Value, dim: int, wraps: bool = False) -> None:
    """Checks the index against the true size. The op's own check knows only the bucket's."""
    if index.spec.dtype not in (torch.int64, torch.int32):
        raise NoRule
    index.fill(None, 0)
    x.plain(dim)
    if x.padded_axes(dim) or site.name.startswith(_WRITES):
        is_index_error = not site.name.startswith(("gather", "scatter"))
        size = x.true(dim) if x.ndim else 1
        index.node = index.derive(ops.in_range, size, wraps, is_index_error).node


def _for_writing(site: Site, index: Value, x: Value, dim: int, wraps: bool = False) -> None:
    """Also sends the junk out of range, where XLA drops a write."""
    _for_reading(site, index, x, dim, wraps)
    index.fill(None, NOWHERE)
    site.tell(ops.CHECKED, True)


_WRITES = (
    "scatter",
    "index_put",
    "_unsafe_index_put",
    "_index_put",
    "index_add",
    "index_copy",
    "index_fill",
    "index_reduce",
)


@rule("embedding")
def embedding(site: Site) -> Any:
    table, ids = site["weight"], site["indices"]
    _for_reading(site, ids, table, 0)
    return site.call([*ids.free(), *table.free(range(1, table.ndim))])


@rule("embedding_dense_backward")
def embedding_backward(site: Site) -> Any:
    grad, ids = site["grad_output"], site["indices"]
    for d in range(ids.ndim):
        site.match((grad, d), (ids, d))
    ids.fill(None, NOWHERE)
    site.sizes("num_weights")
    return site.call([site.result.shape[:1], *grad.free(-1)])


@rule("""
    _embedding_bag _embedding_bag_forward_only _embedding_bag_backward
    _embedding_bag_per_sample_weights_backward
""")
def embedding_bag(site: Site) -> Any:
    """Junk bags start where the real indices end, and the converter puts junk indices in no bag."""
    if site["scale_grad_by_freq"]:
        raise NoRule
    ids = site["indices"]
    for x in site.tensors:
        if x is not site["weight"]:
            x.plain().fill(None, ids.true(0) if x is site["offsets"] else 0)
    site.tell(ops.REAL, ids.extents())
    return site.call()


def _picked(site: Site, x: Value, indices: dict[int, Value]) -> tuple[list[Dim], list[Dim]]:
    """The layouts of the indices together, and of the slices that they pick."""
    together = site.broadcast(indices.values())
    axes = list(indices)
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = x.free(d for d in x.axes() if d not in indices)
    return together, [*others[:first], *together, *others[first:]]


@rule("index.Tensor _unsafe_index.Tensor")
def index(site: Site) -> Any:
    indices = {d: index for d, index in enumerate(site["indices"]) if index is not None}
    _, layout = _picked(site, site.x, indices)
    for dim, index in indices.items():
        _for_reading(site, index, site.x, dim, wraps=True)
    return site.call(layout)


@rule("index_put _unsafe_index_put _index_put_impl")
def index_put(site: Site) -> Any:
    x, values = site.x, site["values"]
    indices = {d: index for d, index in enumerate(site["indices"]) if index is not None}
    (first, mask), *others = indices.items()
    if mask.spec.dtype == torch.bool and not others and values.spec.numel == 1:
        for d in range(mask.ndim):
            site.match((x, first + d), (mask, d))
        return site.call(x.free())
    _, layout = _picked(site, x, indices)
    wide = (d for d in range(-min(values.ndim, len(layout)), 0) if values.shape[d] != 1)
    values.relay({values.ndim + d: layout[d] for d in wide})
    for dim, index in indices.items():
        _for_writing(site, index, x, dim, wraps=True)
    return site.call(x.free())


@rule("index_select")
def index_select(site: Site) -> Any:
    x, index, dim = site.x, site["index"], site.fixed("dim")
    _for_reading(site, index, x, dim)
    layout = x.free()
    if x.ndim:
        layout[dim] = merged(index.free(), site.draft.is_padded)
    return site.call(layout)


@rule("take")
def take(site: Site) -> Any:
    x = site.args["self"] = site.x.reshaped([site.x.spec.numel])
    _for_reading(site, site["index"], x, 0, wraps=True)
    return site.call(site["index"].free())


@rule("index_add index_copy index_reduce index_fill")
def index_write(site: Site) -> Any:
    x, index, source = site.x, site["index"], site["source"]
    axes = x.axes(site.fixed("dim"))
    for d in x.axes() if source is not None else ():
        site.match((source, d), (index, 0) if d in axes else (x, d))
    _for_writing(site, index, x, site["dim"], wraps=site.name == "index_fill")
    return site.call(x.free())


@rule("gather scatter scatter_add scatter_reduce")
def by_element(site: Site) -> Any:
    """Along the other dimensions an index may be shorter than the tensors that it addresses."""
    x, index, source = site.x, site["index"], site["src"]
    axes = x.axes(site.fixed("dim"))
    for d in x.axes() if index.ndim else ():
        lined_up = [t for t in (index, source, None if d in axes else x) if t and t.ndim]
        if all(t.shape[d] == index.shape[d] for t in lined_up):
            site.match(*((t, d) for t in lined_up))
        else:
            for t in lined_up:
                t.plain(d)
    if site.name == "gather":
        _for_reading(site, index, x, site["dim"])
        return site.call(index.free())
    _for_writing(site, index, x, site["dim"])
    return site.call(x.free())


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def negative_log_likelihood(site: Site) -> Any:
    x, target, grad = site["self"], site["target"], site["grad_output"]
    if target.spec.dtype != torch.int64:
        raise NoRule
    each = grad if grad and grad.ndim else None
    layout = [site.match((x, d + (d > 0)), (target, d), (each, d)) for d in range(x.ndim - 1)]
    target.fill(None, site.fixed("ignore_index"))
    classes = min(1, x.ndim - 1)
    site.tell(ops.REAL, x.plain(classes).extents(classes))
    if weight := site["weight"]:
        weight.plain()
    return site.call(x.layout if grad else layout if site.result.ndim else ())
