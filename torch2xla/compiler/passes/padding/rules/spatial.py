"""Convolution, pooling and sampling. Real windows start where they would without padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import sympy

from torch2xla._compat import _torch
from torch2xla.compiler.passes.padding.draft import NOWHERE, Value, lowest
from torch2xla.compiler.passes.padding.layouts import Dim, merged, plain_layout
from torch2xla.compiler.passes.padding.site import NoRule, Site, rule
from torch2xla.graph import padded_ops as ops
from torch2xla.graph.spec import Size


def _with_space(leading: Sequence[Dim], shape: Sequence[Size]) -> list[Dim]:
    return [*leading, *plain_layout(shape[len(leading) :])]


@rule("convolution")
def convolution(site: Site) -> Any:
    x = site["input"]
    space = range(2, x.ndim)
    x.plain(space)
    # Only then does a real window reach past the real entries.
    if site["transposed"] or any(site.fixed("padding")):
        x.fill(space, 0)
    leading = x.free(0)
    if site.fixed("groups") == 1:
        weight, reads = site["weight"], int(not site["transposed"])
        site.match((x, 1), (weight, reads))
        x.fill(1, 0)
        leading.append(site.match((weight.fill(reads, 0), 1 - reads), (site["bias"], 0)))
    made = [(d, n) for d, n in enumerate(site.result.shape) if d > 1 and site.draft.is_padded(n)]
    site.tell(ops.REAL, [*x.extents(0), *([d, *site.draft.extent((n,))] for d, n in made)])
    return site.call(_with_space(leading, site.result.shape))


@rule("convolution_backward")
def convolution_backward(site: Site) -> Any:
    grad, x = site["grad_output"], site["input"]
    site.match((grad, 0), (x, 0))
    for t in (grad, x):
        t.plain(range(2, t.ndim)).fill([0, *range(2, t.ndim)], 0)
    if site.fixed("groups") == 1:
        site.sizes("bias_sizes")
        for t, dims in ((grad, [1]), (x, [1]), (site["weight"], [0, 1])):
            t.plain(dims).fill(dims, 0)
    return site.call(x.layout)


def _planes(site: Site) -> tuple[list[Dim], range]:
    """The layouts of the leading dimensions, and the others, which are made plain."""
    rank = 3 if "3d" in site.name else 1 if "1d" in site.name else 2
    count = site.x.ndim - rank
    for x in site.tensors:
        x.plain(range(count, x.ndim))
    leading = [site.match(*((x, d) for x in site.tensors)) for d in range(count)]
    return leading, range(count, site.x.ndim)


def _box(x: Value, space: range) -> tuple[list[Any], list[Any]]:
    return [x.draft.bucket(x.shape[d]) for d in space], [x.true(d) for d in space]


@rule("max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d")
def max_pool(site: Site) -> Any:
    x, (leading, space) = site.x, _planes(site)
    x.fill(space, lowest(x.spec.dtype))
    if site.name.startswith("adaptive"):
        site.tell(ops.REAL, x.extents(space))
    values, indices = site.call(*[_with_space(leading, site.result.shape)] * 2)
    return values, indices.derive(ops.renumbered, *_box(x, space))


@rule("""
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward
    adaptive_max_pool3d_backward
""")
def max_pool_backward(site: Site) -> Any:
    x, (_, space) = site["self"], _planes(site)
    site["grad_output"].fill(space, 0)
    indices = site["indices"].fill(space, 0)
    site.args["indices"] = indices.derive(ops.renumbered, *reversed(_box(x, space)))
    return site.call(x.layout)


@rule("max_unpool2d max_unpool3d")
def max_unpool(site: Site) -> Any:
    draft, indices, (leading, space) = site.draft, site["indices"], _planes(site)
    box = site.result.shape[space.start :]
    indices = indices.fill(None, 0).derive(ops.in_range, draft.true(math.prod(box)), False, False)
    indices = indices.derive(ops.renumbered, *reversed(draft.extent(box)))
    site.args["indices"] = indices.fill(None, NOWHERE)
    site.sizes("output_size")
    site.tell(ops.CHECKED, True)
    return site.call(_with_space(leading, site.result.shape))


@rule("avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward")
def average_pool(site: Site) -> Any:
    leading, space = _planes(site)
    site.x.fill(space, 0)
    site.tell(ops.REAL, site["self"].extents(space))
    return site.call(_with_space(leading, site.result.shape))


@rule("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d _adaptive_avg_pool2d_backward
    _adaptive_avg_pool3d_backward
""")
def adaptive_average_pool(site: Site) -> Any:
    x, (leading, space), shape = site.x, _planes(site), site.result.shape
    site.sizes("output_size")
    if not any(site.draft.is_padded(sizes[d]) for d in space for sizes in (x.shape, shape)):
        return site.call(_with_space(leading, shape))
    is_backward = site.name.endswith("backward")
    for d in space:
        counts = [x.true(d), site.draft.true(shape[d])][:: -1 if is_backward else 1]
        x = x.derive(ops.adaptive_means, d, *counts, is_backward, sizes={d: shape[d]})
    return x


@rule("""
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward
    upsample_trilinear3d_backward _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward
""")
def with_exact_planes(site: Site) -> Any:
    """Where sizes are symbolic, torch traces most resizing as indexing, which has its own rules."""
    leading, space = _planes(site)
    sizes = [
        shape[d] for shape in (site.result.shape, *(x.shape for x in site.tensors)) for d in space
    ]
    if any(map(site.draft.is_padded, sizes)):
        raise NoRule(*sizes)
    site.sizes("input_size")
    return site.call(*[_with_space(leading, site.result.shape)] * 2)


def _patches(site: Site, image: Sequence[Size]) -> Dim:
    """The layout of the dimension that has each of an image's patches, row by row."""
    names = "kernel_size", "dilation", "padding", "stride"
    settings = (list(site.fixed(name)) * 2 for name in names)
    counts: Any = (
        _torch.FloorDiv(sympy.sympify(size + 2 * pad - dilation * (taps - 1) - 1), stride) + 1
        for size, taps, dilation, pad, stride in zip(image[-2:], *settings, strict=False)
    )
    return merged(plain_layout(int(n) if n.is_number else n for n in counts), site.draft.is_padded)


@rule("im2col")
def to_patches(site: Site) -> Any:
    x = site.x.plain([-2, -1]).fill([-2, -1], 0)
    leading = _with_space(x.free(range(x.ndim - 3)), site.result.shape[:-1])
    return site.call([*leading, _patches(site, x.shape)])


@rule("col2im")
def from_patches(site: Site) -> Any:
    x, shape = site.x, site.result.shape
    site.sizes("output_size")
    x.relay({x.ndim - 1: _patches(site, shape)}).fill(-1, 0)
    return site.call(_with_space(x.free(range(x.ndim - 2)), shape))


@rule("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(site: Site) -> Any:
    x = site.x.plain([-3, -2, -1])
    return site.call(_with_space(x.free(range(x.ndim - 3)), site.result.shape))


@rule("grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample(site: Site) -> Any:
    x, grid, grad = site["input"], site["grid"], site["grad_output"]
    batch, channels = site.match((x, 0), (grid, 0), (grad, 0)), site.match((x, 1), (grad, 1))
    points = [site.match((grid, d), (grad, d + 1)) for d in range(1, grid.ndim - 1)]
    space = range(2, x.ndim)
    site.tell(ops.REAL, x.plain(space).fill(space, 0).extents(space))
    grid.fill(range(grid.ndim - 1), 0)
    if grad is None:
        return site.call([batch, channels, *points])
    grad.fill(None, 0)
    x.fill(1, 0)
    return site.call(x.layout, grid.layout)
