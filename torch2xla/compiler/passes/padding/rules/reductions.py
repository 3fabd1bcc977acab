"""Reductions, products and orderings. Each first selects its neutral value into the junk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch2xla.compiler.passes.padding.draft import highest, lowest
from torch2xla.compiler.passes.padding.site import NoRule, Site, rule
from torch2xla.graph import padded_ops as ops

_NEUTRAL = {
    **dict.fromkeys(("sum", "nansum", "any", "count_nonzero", "_is_any_true"), lambda dtype: 0),
    **dict.fromkeys(("prod", "all", "_is_all_true"), lambda dtype: 1),
    **dict.fromkeys(("amax", "max", "argmax", "logsumexp"), lowest),
    **dict.fromkeys(("amin", "min", "argmin"), highest),
}


def _sorted_last(dtype: torch.dtype) -> Any:
    return math.nan if dtype.is_floating_point else highest(dtype)


def _reduced_axes(site: Site) -> list[int]:
    dims = site.fixed("dim")
    is_none = site.name in ("any", "all") and dims in ([], ())
    return [] if is_none else site.x.axes(dims if dims == 0 else dims or None)


def _call_reduced(site: Site, axes: Sequence[int]) -> Any:
    kept = site.result.ndim == site.x.ndim
    dims = enumerate(site.x.free())
    layout = [(1,) if d in axes else dim for d, dim in dims if kept or d not in axes]
    return site.call(layout, layout)


@rule("""
    sum nansum any all count_nonzero _is_any_true _is_all_true prod amax amin max.default max.dim
    min.default min.dim argmax argmin logsumexp
""")
def reduce(site: Site) -> Any:
    x, axes = site.x, _reduced_axes(site)
    if site.name == "logsumexp" and not x.spec.dtype.is_floating_point:
        raise NoRule
    if site.name.startswith("arg") and site["dim"] is None:
        x = site.args["self"] = x.reshaped([x.spec.numel]).plain()
        x.fill(0, _NEUTRAL[site.name](x.spec.dtype))
        return site.call()
    # Of equal values the first is taken, which is a real one if those come first.
    if site.name.startswith("arg") or isinstance(site.out, tuple):
        x.plain(axes)
    x.fill(axes, _NEUTRAL[site.name](x.spec.dtype))
    return _call_reduced(site, axes)


@rule("mean var.correction var_mean.correction std.correction std_mean.correction")
def average(site: Site) -> Any:
    axes = _reduced_axes(site)
    site.tell(ops.REAL, site.x.extents(axes))
    return _call_reduced(site, axes)


@rule("linalg_vector_norm")
def vector_norm(site: Site) -> Any:
    axes = _reduced_axes(site)
    site.x.fill(axes, math.inf if site.fixed("ord") < 0 else 0)
    return _call_reduced(site, axes)


@rule("aminmax")
def extremes(site: Site) -> Any:
    """No one value is neutral for both, so the junk repeats the last real entry."""
    x, axes = site.x, _reduced_axes(site)
    for d in x.padded_axes(axes):
        x.node = x.plain(d).derive(ops.remapped, d, "replicate", x.true(d), 0).node
    return _call_reduced(site, axes)


@rule("median nanmedian")
def median(site: Site) -> Any:
    x = site.x
    if site["dim"] is None:
        x = site.args["self"] = x.reshaped([x.spec.numel])
    axes = x.axes(site.fixed("dim"))
    site.tell(ops.REAL, x.plain(axes).fill(axes, _sorted_last(x.spec.dtype)).extents(axes))
    return site.call() if site["dim"] is None else _call_reduced(site, axes)


@rule("mode")
def across_exact(site: Site) -> Any:
    axes = _reduced_axes(site)
    if padded := site.x.padded_axes(axes):
        raise NoRule(*(site.x.shape[d] for d in padded))
    return _call_reduced(site, axes)


@rule("_softmax _safe_softmax _log_softmax")
def softmax(site: Site) -> Any:
    return site.call(site.x.fill(site.fixed("dim"), -math.inf).free())


@rule("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(site: Site) -> Any:
    layout = site.broadcast(site.tensors)
    for x in site.tensors:
        x.fill(site.fixed("dim"), 0)
    return site.call(layout)


@rule("cumsum cumprod logcumsumexp cummax cummin")
def running(site: Site) -> Any:
    layout = site.x.plain(site.fixed("dim")).free()
    return site.call(layout, layout)


@rule("sort topk kthvalue")
def order(site: Site) -> Any:
    """Junk comes last, and behind real entries that equal it, since these ops are stable."""
    x, axes = site.x, site.x.axes(site.fixed("dim"))
    last = lowest if site["descending"] or site["largest"] else _sorted_last
    x.plain(axes).fill(axes, last(x.spec.dtype))
    if site.name == "kthvalue":
        return _call_reduced(site, axes)
    site.sizes("k")
    layout = [(site.result.shape[d],) if d in axes else dim for d, dim in enumerate(x.free())]
    return site.call(layout, layout)


@rule("histc")
def histogram(site: Site) -> Any:
    low, high = site.fixed("min"), site.fixed("max")
    if low == high or (outside := lowest(site.x.spec.dtype)) >= low:
        raise NoRule
    site.x.fill(None, outside)
    return site.call()


@rule("mm bmm mv dot vdot _int_mm addmm baddbmm addmv addbmm")
def product(site: Site) -> Any:
    *bias, a, b = site.tensors
    inner = -2 if b.ndim > 1 else -1
    site.match((a, -1), (b, inner))
    a.fill(-1, 0)
    b.fill(inner, 0)
    layout = [site.match((a, 0), (b, 0))] if b.ndim == 3 else []
    if site.name == "addbmm":
        layout = []
        a.fill(0, 0)
        b.fill(0, 0)
    layout += [*a.free([-2] * (a.ndim > 1)), *b.free([-1] * (b.ndim > 1))]
    for x in bias:
        x.relay({x.ndim + d: layout[d] for d in range(-x.ndim, 0) if x.shape[d] != 1})
    if a.ndim == 2:
        site.tell(ops.REAL, a.extents(0))
    return site.call(layout)


@rule("_weight_int8pack_mm _weight_int4pack_mm_for_cpu")
def quantized_product(site: Site) -> Any:
    site.tell(ops.REAL, site.x.extents(0))
    return site.call([*site.x.free([0]), (site.result.shape[1],)])


@rule("_grouped_mm transformers::grouped_mm_fallback transformers::grouped_mm_fallback_backward")
def grouped_product(site: Site) -> Any:
    """The groups end at or before the last real row, and rows past their end are not read."""
    a, b, _, *grad = site.tensors
    if (a.ndim, b.ndim) == (2, 3):
        for rows in (a, *grad):
            rows.plain(0)
    elif (a.ndim, b.ndim) == (2, 2):
        a.plain(1)
        b.plain(0)
    return site.call()


@rule("_fft_c2c _fft_r2c _fft_c2r")
def transform(site: Site) -> Any:
    x, axes = site.x, site.x.axes(site.fixed("dim"))
    return site.call([(n,) if d in axes else x.free(d)[0] for d, n in enumerate(site.result.shape)])


@rule("_cdist_forward")
def distances(site: Site) -> Any:
    a, b = site.tensors
    site.match((a, -1), (b, -1))
    batch = site.broadcast([a.fill(-1, 0), b.fill(-1, 0)], range(-site.result.ndim, -2))
    return site.call([*batch, *a.free(-2), *b.free(-2)])


@rule("_cdist_backward")
def distances_backward(site: Site) -> Any:
    grad, a, b, distance = site.tensors
    site.match((a, -1), (b, -1))
    batch = site.broadcast(site.tensors, range(-site.result.ndim, -2))
    rows = site.match((a, -2), (grad, -2), (distance, -2))
    site.match((b, -2), (grad, -1), (distance, -1))
    for x, dim, neutral in ((grad, -1, 0), (b, -2, 0), (distance, -1, math.inf)):
        x.fill(dim, neutral)
    return site.call([*batch, rows, a.layout[-1]])


@rule("_trilinear")
def trilinear(site: Site) -> Any:
    """Each operand names the dimensions that it lacks."""
    lacking = [site.fixed(f"expand{i}") for i in (1, 2, 3)]
    rank = site.x.ndim + len(lacking[0])
    summed, layout = {d % rank for d in site.fixed("sumdim")}, []
    has = [[d for d in range(rank) if d not in {n % rank for n in dims}] for dims in lacking]
    for d in range(rank):
        places = [(x, own.index(d)) for x, own in zip(site.tensors, has, strict=True) if d in own]
        dim = site.match(*places)
        if d not in summed:
            layout.append(dim)
        for x, axis in places if d in summed else ():
            x.fill(axis, 0)
    return site.call(layout)


@rule("linalg_cross")
def cross(site: Site) -> Any:
    return site.call(site.broadcast(site.tensors))


@rule("trace")
def trace(site: Site) -> Any:
    site.x.plain().fill(None, 0)
    return site.call()
