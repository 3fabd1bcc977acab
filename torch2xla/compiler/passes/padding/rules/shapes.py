"""Views, slices, joins and the other ops that move entries by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch2xla.compiler.passes.padding.draft import Value
from torch2xla.compiler.passes.padding.layouts import merged, plain_layout
from torch2xla.compiler.passes.padding.site import Site, rule
from torch2xla.graph import padded_ops as ops
from torch2xla.graph.spec import Size, spec_of


@rule("""
    view.default view_copy.default _unsafe_view _reshape_copy _reshape_alias squeeze squeeze_copy
    unsqueeze unsqueeze_copy
""")
def reshape(site: Site) -> Value:
    site.sizes("size", "stride")
    return site.x.reshaped(site.result.shape)


@rule("permute permute_copy transpose transpose_copy t t_copy")
def permute(site: Site) -> Any:
    order = site.x.axes(site.fixed("dims"))
    if "dims" not in site.args and order:
        a, b = site.fixed("dim0") or 0, site.fixed("dim1") if "dim1" in site.args else -1
        order[a], order[b] = order[b], order[a]
    return site.call(site.x.free(order))


@rule("expand expand_copy")
def expand(site: Site) -> Any:
    site.sizes("size")
    layout = list(plain_layout(site.result.shape))
    for d in range(-site.x.ndim, 0):
        if site.x.shape[d] != 1:
            [layout[d]] = site.x.free(d)
    return site.call(layout)


@rule("repeat")
def repeat(site: Site) -> Any:
    site.sizes("repeats")
    dims = [*[(1,)] * (site.result.ndim - site.x.ndim), *site.x.free()]
    counts = (n if isinstance(n, int) else spec_of(n).expr for n in site["repeats"])
    pairs = zip(counts, dims, strict=True)
    return site.call([merged([(count,), dim], site.draft.is_padded) for count, dim in pairs])


@rule("slice slice_copy")
def slice_(site: Site) -> Value:
    x, [dim], start = site.x, site.x.axes(site.fixed("dim")), site.true("start") or 0
    site.sizes("end")
    x.free()
    if start == 0 and site.result.shape == x.shape:
        return x
    size, step = site.result.shape[dim], site.fixed("step")
    return x.plain(dim).derive(ops.window, dim, x.position(dim, start), step, sizes={dim: size})


@rule("narrow_copy")
def narrow(site: Site) -> Value:
    site.sizes("length")
    [dim] = site.x.axes(site.fixed("dim"))
    return _pieces(site, site.x.position(dim, site.true("start")), [site.result.shape[dim]])[0]


@rule("select.int select_copy")
def select(site: Site) -> Value:
    [dim] = site.x.axes(site.fixed("dim"))
    [row] = _pieces(site, site.x.position(dim, site.true("index"), is_element=True), [1])
    return _without(row, dim)


@rule(
    "split split_copy split_with_sizes split_with_sizes_copy unsafe_split unsafe_split_with_sizes"
)
def split(site: Site) -> list[Value]:
    site.sizes("split_size", "split_sizes")
    return _pieces(site, 0, [part.shape[site.fixed("dim")] for part in site.out])


@rule("unbind unbind_copy")
def unbind(site: Site) -> list[Value]:
    [dim] = site.x.axes(site.fixed("dim"))
    return [_without(row, dim) for row in _pieces(site, 0, [1] * len(site.out))]


def _pieces(site: Site, start: Any, sizes: Sequence[Size]) -> list[Value]:
    x, [dim] = site.x, site.x.axes(site.fixed("dim"))
    x.plain(dim).free()
    starts = [start, *(site.draft.true(sum(sizes[:i])) for i in range(1, len(sizes)))]
    pairs = zip(starts, sizes, strict=True)
    return [x.derive(ops.window, dim, at, 1, sizes={dim: size}) for at, size in pairs]


def _without(row: Value, dim: int) -> Value:
    shape, layout = ([*part[:dim], *part[dim + 1 :]] for part in (row.shape, row.layout))
    return row.draft.make(ops.reshaped, (row,), row.spec, shape, layout)


def _with_row(x: Value, dim: int) -> Value:
    layout = x.free()
    layout.insert(dim, (1,))
    return x.draft.make(ops.reshaped, (x,), x.spec, (*x.shape[:dim], 1, *x.shape[dim:]), layout)


@rule("slice_scatter select_scatter slice_backward select_backward")
def write_back(site: Site) -> Value:
    """The forward ops write into a tensor, and the backward ones into zeros."""
    draft, shape, is_row = site.draft, site.result.shape, site.name.startswith("select")
    dim, source = site.fixed("dim") % len(shape), site.tensors[-1]
    source = _with_row(source, dim) if is_row else source
    site.sizes("input_sizes", "end")
    base = site["self"] or draft.make(ops.expanded, (0,), site.result, shape, plain_layout(shape))
    for d in range(len(shape)):
        if d != dim and site["self"] is not None:
            site.match((base, d), (source, d))
    start = site.true("index" if is_row else "start") or 0
    source.free()
    if start == 0 and source.shape == shape and source.spec.dtype == site.result.dtype:
        base.free()
        return source
    start, step = base.plain(dim).position(dim, start, is_row), site.fixed("step") or 1
    layout = [*source.plain(dim).layout]
    layout[dim] = (shape[dim],)
    args = (source, site["self"] or 0, dim, start, source.true(dim), step)
    return draft.make(ops.placed, args, site.result, shape, layout)


@rule("cat")
def cat(site: Site) -> Any:
    dim = site.fixed("dim") % site.result.ndim
    parts = [x for x in site.tensors if 0 not in x.shape]
    for x in site.tensors:
        x.free()
    layout = [
        (size,) if d == dim else site.match(*((x, d) for x in parts))
        for d, size in enumerate(site.result.shape)
    ]
    for x in parts:
        x.plain(dim)
    if not any(x.padded_axes(dim) for x in parts[:-1]):
        return site.call(layout)
    args = (parts, dim, [x.true(dim) for x in parts])
    return site.draft.make(ops.joined, args, site.result, site.result.shape, layout)


@rule("stack")
def stack(site: Site) -> Any:
    layout = site.broadcast(site.tensors)
    layout.insert(site.fixed("dim") % site.result.ndim, (len(site.tensors),))
    return site.call(layout)


@rule("flip")
def flip(site: Site) -> Value:
    x = site.x
    x.free()
    for dim in x.axes(site.fixed("dims")):
        x = x.plain(dim).derive(ops.remapped, dim, "flip", x.true(dim), 0)
    return x


@rule("roll")
def roll(site: Site) -> Value:
    dims = site.fixed("dims")
    site.x.free()
    x = site.x if dims else site.x.reshaped([site.x.spec.numel])
    for shift, dim in zip(site.true("shifts"), x.axes(dims or [0]), strict=True):
        x = x.plain(dim).derive(ops.remapped, dim, "wrap", x.true(dim), shift)
    return x if dims else x.reshaped(site.result.shape)


@rule("""
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward
""")
def pad(site: Site) -> Value:
    name = "pad" if "pad" in site.args else "padding"
    site.sizes(name)
    for tensor in site.tensors:
        tensor.free()
    x, amounts, how = site.x, site[name], "reflect" if "reflection" in site.name else "replicate"
    for i in range(0, len(amounts), 2):
        dim = x.ndim - 1 - i // 2
        if amounts[i] == 0 and amounts[i + 1] == 0:
            continue
        low, size = site.true_number(amounts[i]), {dim: site.result.shape[dim]}
        x.plain(dim)
        if site.name == "constant_pad_nd":
            x = x.derive(ops.placed, site.true("value"), dim, low, x.true(dim), 1, sizes=size)
        elif site.name.endswith("backward"):
            true = site.draft.true(size[dim])
            x = x.fill(dim, 0).derive(ops.remapped_back, dim, how, true, low, sizes=size)
        else:
            x = x.derive(ops.remapped, dim, how, x.true(dim), low, sizes=size)
    return x


@rule("diagonal diagonal_copy")
def diagonal(site: Site) -> Any:
    x, dims = site.x, site.x.axes([site.fixed("dim1"), site.fixed("dim2")])
    x.plain(dims)
    return site.call([*x.free(d for d in x.axes() if d not in dims), site.result.shape[-1:]])


@rule("diag_embed diagonal_backward")
def from_diagonal(site: Site) -> Any:
    site.sizes("input_sizes")
    shape = site.result.shape
    dims = [site.fixed(name) % len(shape) for name in ("dim1", "dim2")]
    others = iter(site.x.plain(-1).fill(-1, 0).free())
    return site.call([(size,) if d in dims else next(others) for d, size in enumerate(shape)])


@rule("diagonal_scatter")
def diagonal_scatter(site: Site) -> Any:
    site["src"].plain()
    site.x.plain()
    return site.call()


@rule("unfold unfold_copy")
def unfold(site: Site) -> Any:
    [dim] = site.x.axes(site.fixed("dimension"))
    layout = site.x.plain(dim).free()
    layout[dim] = (site.result.shape[dim],)
    return site.call([*layout, site.result.shape[-1:]])


@rule("unfold_backward")
def unfold_backward(site: Site) -> Any:
    site.sizes("input_sizes")
    dim = site.fixed("dim") % site.result.ndim
    layout = site.x.plain(dim).fill(dim, 0).free(range(site.result.ndim))
    layout[dim] = (site.result.shape[dim],)
    return site.call(layout)


@rule("glu glu_backward")
def glu(site: Site) -> Any:
    [dim] = site.x.axes(site.fixed("dim"))
    places = enumerate(site.result.shape)
    return site.call(
        [(n,) if d == dim else site.match(*((x, d) for x in site.tensors)) for d, n in places]
    )
