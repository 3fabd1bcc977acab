"""Ops that treat each element alone, and those that make new tensors."""

from __future__ import annotations

from typing import Any

import torch

from torch2xla.compiler.passes.padding.draft import highest
from torch2xla.compiler.passes.padding.site import NoRule, Site, rule
from torch2xla.graph import padded_ops as ops

# These check their operands, or loop for as long as one says. All of them take a one.
_WARY = (
    *("bernoulli", "binomial", "normal", "poisson", "_standard_gamma", "igamma", "gcd", "lcm"),
    *("polygamma", "special_"),
)
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


@rule("""
    _conj _conj_copy _lazy_clone _neg_view _neg_view_copy _prelu_kernel _prelu_kernel_backward
    _standard_gamma _to_copy alias alias_copy bernoulli binomial cauchy complex copy detach
    detach_copy elu_backward empty_like exponential fake_quantize_per_tensor_affine_cachemask fill
    floor_divide full_like geometric hardshrink_backward hardsigmoid_backward hardswish
    hardswish_backward hardtanh_backward isin.Tensor_Scalar leaky_relu_backward lift lift_fresh
    lift_fresh_copy log_normal masked_fill mish_backward native_dropout native_dropout_backward
    normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal_functional ones_like poisson
    polar rand_like randint_like randn_like random rsub softplus_backward softshrink_backward
    uniform zero zeros_like log_sigmoid_forward log_sigmoid_backward rrelu_with_noise_functional
    prims::convert_element_type
""")
def pointwise(site: Site) -> Any:
    layout = site.broadcast(x for x in site.tensors if x.shape != (0,))
    is_integer_division = site.name in _DIVISIONS and not site.result.dtype.is_floating_point
    if is_integer_division or site.name.startswith(_WARY):
        for x in site.tensors:
            x.fill(None, 1)
    results = site.out if isinstance(site.out, tuple) else [site.out]
    return site.call(*(layout if r and r.ndim == len(layout) else None for r in results))


@rule("""
    _efficientzerotensor empty empty_permuted empty_strided eye full new_empty new_empty_strided
    new_full new_ones new_zeros ones rand randint randn scalar_tensor zeros normal.float_float
""")
def new(site: Site) -> Any:
    site.sizes("size", "stride", "n", "m")
    for x in site.tensors:
        x.free()
    return site.call()


@rule("arange")
def arange(site: Site) -> Any:
    site.sizes("end")
    return site.call()


@rule("masked_scatter masked_scatter_backward")
def masked_scatter(site: Site) -> Any:
    """Both sides are read in row-major order, which padding keeps among the real entries."""
    x, mask = site.x, site["mask"]
    layout = site.broadcast([x, mask])
    if site["source"] is None:  # the backward
        mask.expand(x.shape, layout).fill(None, False)
        site.sizes("sizes")
        # Its real entries come first in row-major order, whatever its shape.
        size, packed = site.result.numel, site.call()
        flat = site.draft.make(ops.reshaped, (packed,), packed.spec, [size], [(size,)])
        return flat.reshaped(packed.shape)
    mask.expand(site.result.shape, layout).fill(None, False)
    source = site.args["source"] = site["source"].reshaped([site["source"].spec.numel]).plain()
    site.tell(ops.REAL, source.extents())
    return site.call(layout)


@rule("tril triu")
def triangle(site: Site) -> Any:
    return site.call(site.x.plain([-2, -1]).free())


@rule("view_as_real view_as_real_copy")
def view_as_real(site: Site) -> Any:
    return site.call([*site.x.free(), (2,)])


@rule("view_as_complex view_as_complex_copy")
def view_as_complex(site: Site) -> Any:
    return site.call(site.x.free(range(site.x.ndim - 1)))


@rule("view.dtype")
def view_as_dtype(site: Site) -> Any:
    if site.x.spec.dtype.itemsize != site.result.dtype.itemsize:
        raise NoRule
    return site.call(site.x.free())


@rule("""
    isin.Tensor_Tensor fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
""")
def looked_up(site: Site) -> Any:
    return site.call(*[site.x.free()] * 2)


@rule("bucketize.Tensor searchsorted.Tensor")
def searched(site: Site) -> Any:
    values, table = site["self"], site["boundaries"] or site["sorted_sequence"]
    if site["sorter"]:
        raise NoRule
    for d in range(table.ndim - 1):
        site.match((table, d), (values, d))
    table.plain(-1).fill(-1, highest(table.spec.dtype))
    found = site.call(values.free())
    if not table.padded_axes(-1):
        return found
    return found.derive(torch.ops.aten.clamp_max.default, table.true(-1))


@rule("multinomial")
def draw_classes(site: Site) -> Any:
    x = site.x.plain(-1).fill(range(site.x.ndim - 1), 1).fill(-1, 0)
    return site.call([*x.layout[:-1], site.result.shape[-1:]])


@rule("_assert_async")
def assertion(site: Site) -> Any:
    site.x.fill(None, 1)
    return site.call()
