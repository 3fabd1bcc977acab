"""Where the real entries of a padded tensor are.

Each dimension is a tuple of factors. Seen as an array with one axis for each factor, the real
entries come first along every axis. So a view that merges dimensions moves no data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import sympy

from torch2xla._compat import _torch
from torch2xla.graph.spec import Size

Dim = tuple[Size, ...]
Layout = tuple[Dim, ...]
IsPadded = Callable[[Size], bool]


def plain_layout(shape: Iterable[Size]) -> Layout:
    return tuple((size,) for size in shape)


def merged(dims: Iterable[Dim], is_padded: IsPadded) -> Dim:
    """The dimensions as one. A factor that has no padding joins the one before it."""
    factors: list[Size] = []
    for factor in (factor for dim in dims for factor in dim if factor != 1):
        if factors and not is_padded(factor):
            factors[-1] *= factor
        else:
            factors.append(factor)
    return tuple(factors) or (1,)


def regrouped(
    layout: Layout, shape: Sequence[Size], is_padded: IsPadded, example: Callable[[Size], int]
) -> Layout | None:
    """The layout of the same array under another shape, or None if entries would have to move."""
    left, dims = list(merged(layout, is_padded)), []
    first = next((d for d, size in enumerate(shape) if size != 1), 0)
    for d in reversed(range(len(shape))):
        taken, wanted = (left, 1) if d == first else ([], shape[d])
        while wanted != 1:
            if not left:
                return None
            factor = left.pop()
            if (rest := quotient(wanted, factor)) is not None:
                taken, wanted = [factor, *taken], rest
            elif not is_padded(wanted) and example(factor) % example(wanted) == 0:
                left.append(quotient(factor, wanted) or _torch.FloorDiv(factor, wanted))
                taken, wanted = [wanted, *taken], 1
            else:
                return None
        dims.append(merged([tuple(taken)], is_padded))
    return tuple(reversed(dims))


def differing_part(before: Dim, after: Dim) -> tuple[Size, Dim, Dim]:
    """The size of what both start with, and each without what both start and end with."""
    outer: Size = 1
    while min(len(before), len(after)) > 1 and before[0] == after[0]:
        outer, before, after = outer * before[0], before[1:], after[1:]
    while min(len(before), len(after)) > 1 and before[-1] == after[-1]:
        before, after = before[:-1], after[:-1]
    inner = math.gcd(
        *(int(sympy.sympify(f[-1]).as_content_primitive()[0]) for f in (before, after))
    )
    return outer, *((*f[:-1], quotient(f[-1], inner or 1)) for f in (before, after))  # type: ignore[return-value]


@lru_cache(maxsize=4096)
def quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, if that is a whole number at all sizes."""
    ratio = sympy.sympify(a) / b
    if ratio.as_numer_denom()[1] != 1 and ratio.has(sympy.Add):
        parts = {part: sympy.Dummy() for part in ratio.atoms(sympy.Function, sympy.Max, sympy.Min)}
        ratio = sympy.cancel(ratio.xreplace(parts)).xreplace({v: k for k, v in parts.items()})
    if ratio.as_numer_denom()[1] != 1:
        return None
    return int(ratio) if ratio.is_number else ratio
