"""The foreach ops, each as its single-tensor converter applied along the lists."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax

from torch2xla.converters.arrays import full, ranked
from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widened
from torch2xla.converters.elementwise import arithmetic, unary
from torch2xla.converters.reductions import reduction
from torch2xla.converters.registry import TABLE, aten, converter
from torch2xla.converters.sums import summed
from torch2xla.converters.tensors import creation


def _each(ctx: Context) -> list[Context]:
    """A context for each result."""
    contexts = [copy.copy(ctx) for _ in ctx.out]
    for context, out in zip(contexts, ctx.out, strict=True):
        context.out = out
    return contexts


def _foreach(name: str, overloads: str, fn: Callable[..., Array], promote: bool = True) -> None:
    op = getattr(aten, f"_foreach_{name}")

    @converter(*(getattr(op, o) for o in overloads.split()), dynamic=("scalar", "scalars", "value"))
    def apply(ctx: Context, *operands: Any, **options: Any) -> list[Array]:
        results = []
        for i, context in enumerate(_each(ctx)):
            args = [a[i] if isinstance(a, (list, tuple)) else a for a in operands]
            dtype = widened(context.out.dtype)
            args = [cast(a, dtype) for a in args] if promote else args
            scales = {key: cast(value, dtype) for key, value in options.items() if value != 1}
            results.append(cast(fn(context, *args, **scales), context.out.dtype))
        return results


_UNARY = (
    "acos asin atan ceil cos cosh erf erfc exp expm1 floor frac log log10 log1p log2 neg "
    "reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"
)
for _name in _UNARY.split():
    _foreach(_name, "default", TABLE.builtin[f"aten.{_name}.default"].fn)

_foreach("lgamma", "default", lambda ctx, x: lax.lgamma(x))
_foreach("abs", "default", lambda ctx, x: unary.absolute(x), promote=False)
_foreach("clone", "default", creation.same, promote=False)
_foreach("copy", "default", creation.copy, promote=False)
_foreach("max", "default", reduction.amax, promote=False)
_foreach("zero", "default", lambda ctx, x: full(x, 0), promote=False)

_BINARY = "List Scalar ScalarList"
_foreach("add", f"{_BINARY} Tensor", arithmetic.add)
_foreach("sub", _BINARY, arithmetic.sub)
_foreach("mul", f"{_BINARY} Tensor", arithmetic.mul)
_foreach("div", f"{_BINARY} Tensor", arithmetic.div)
_foreach("pow", f"{_BINARY} ScalarAndTensor", arithmetic.power)
_foreach("lerp", _BINARY, arithmetic.lerp)
for _name in ("maximum", "clamp_min"):
    _foreach(_name, _BINARY, lambda ctx, a, b: lax.max(*ranked(a, b)))
for _name in ("minimum", "clamp_max"):
    _foreach(_name, _BINARY, lambda ctx, a, b: lax.min(*ranked(a, b)))


def _scaled_update(name: str, fn: Callable[..., Array]) -> None:
    _foreach(name, "Scalar ScalarList", lambda ctx, x, a, b, value: fn(ctx, x, a, b, value=value))

    @converter(getattr(aten, f"_foreach_{name}").Tensor)
    def by_tensor(ctx: Context, xs: Any, left: Any, right: Any, values: Array) -> list[Array]:
        apply = TABLE.builtin[f"aten._foreach_{name}.ScalarList"].fn
        return apply(ctx, xs, left, right, list(values))


_scaled_update("addcmul", arithmetic.addcmul)
_scaled_update("addcdiv", arithmetic.addcdiv)


@converter(aten._foreach_norm.Scalar)
def norm(ctx: Context, xs: Sequence[Array], order: float = 2) -> list[Array]:
    pairs = zip(_each(ctx), xs, strict=True)
    return [reduction.vector_norm(context, x, order, None, False) for context, x in pairs]


@converter(aten._foreach_powsum.Scalar)
def powsum(ctx: Context, xs: Sequence[Array], order: float = 2) -> list[Array]:
    return [
        cast(
            summed(ctx, cast(unary.absolute(x), widened(out.dtype)) ** order, range(x.ndim)),
            out.dtype,
        )
        for out, x in zip(ctx.out, xs, strict=True)
    ]


@converter(aten._foreach_mm.default)
def mm(ctx: Context, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    return [lax.dot(a, b) for a, b in zip(left, right, strict=True)]
