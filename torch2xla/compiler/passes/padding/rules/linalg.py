"""Factorisations and solvers. The identity fills the junk, so no padded system is singular."""

from __future__ import annotations

from typing import Any

import torch

from torch2xla.compiler.passes.padding.draft import Value
from torch2xla.compiler.passes.padding.layouts import plain_layout
from torch2xla.compiler.passes.padding.site import NoRule, Site, rule
from torch2xla.graph import padded_ops as ops
from torch2xla.graph.ops import arguments
from torch2xla.graph.spec import spec_of

aten = torch.ops.aten


def _fill_with_identity(x: Value, axes: list[int]) -> None:
    draft, shape = x.draft, x.shape[-2:]
    sizes = tuple(map(draft.bucket, shape))
    x.plain(axes).fill(axes, draft.make(aten.eye.m, sizes, x.spec, shape, plain_layout(shape)))


def _square(matrix: Value) -> None:
    """A system with the identity beside it on the diagonal has the same solution and factors."""
    is_square = matrix.shape[-1] == matrix.shape[-2]
    _fill_with_identity(matrix, matrix.axes()[: None if is_square else -2])


def _without_swaps(pivots: Value, matrix: Value) -> None:
    draft, count = pivots.draft, pivots.shape[-1]
    if matrix.shape[-1] != matrix.shape[-2] and draft.is_padded(count):
        raise NoRule(count)
    draft.claim(count, matrix.shape[-1])
    limit = draft.true(matrix.shape[-2] + 1)
    pivots.node = pivots.plain().fill(None, 1).derive(ops.in_range, limit, False, False).node
    ends = (1, draft.bucket(count + 1))
    pivots.fill(None, draft.make(aten.arange.start, ends, pivots.spec, [count], [(count,)]))


@rule("""
    cholesky cholesky_inverse linalg_cholesky_ex linalg_inv_ex linalg_lu linalg_lu_factor_ex
    _linalg_det _linalg_slogdet
""")
def factorise(site: Site) -> Any:
    # torch factors a matrix or its transpose by its strides, which filling would change.
    if site.name.endswith("det") and not spec_of(arguments(site.node)["A"]).is_contiguous:
        raise NoRule
    _square(site.x)
    return site.call()


@rule("lu_unpack")
def unpack(site: Site) -> Any:
    _square(site.x)
    site["LU_pivots"].free()
    if site["unpack_pivots"]:
        _without_swaps(site["LU_pivots"], site.x)
    return site.call()


@rule("""
    _linalg_solve_ex linalg_solve_triangular linalg_lu_solve triangular_solve cholesky_solve
    _cholesky_solve_helper
""")
def solve(site: Site) -> Any:
    matrix, *pivots, known = site.tensors[:: 1 if "linalg" in site.name else -1]
    if 1 < known.ndim < matrix.ndim and known.shape != matrix.shape[:-1]:
        raise NoRule  # at a bucket's sizes it might pass for a batch of vectors
    _square(matrix)
    for rows in pivots:
        _without_swaps(rows, matrix)
    known.plain().fill(None, 0)
    return site.call()


@rule("_linalg_check_errors")
def check_errors(site: Site) -> Any:
    site.x.fill(None, 0)
    return site.call()


@rule("linalg_matrix_exp")
def exponential(site: Site) -> Any:
    site.x.plain().fill(None, 0)
    return site.call()


@rule("_linalg_svd _linalg_eigh linalg_qr")
def spectral(site: Site) -> Any:
    """Only the batch is padded, since more rows or columns would add values of their own."""
    _fill_with_identity(site.x, site.x.axes()[:-2])
    return site.call()
