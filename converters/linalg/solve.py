"""LU and Cholesky factorisations, and the solvers, inverses and determinants built on them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.results import as_results

_FAILURES = {
    "cholesky": "The factorization could not be completed because the input is not "
    "positive-definite.",
    "inv": "A diagonal element is zero, the inversion could not be completed because the input "
    "matrix is singular.",
    "solve": "The solver failed because the input matrix is singular.",
    "lu_factor": "A pivot is zero and using it on lu_solve would result in a division by zero.",
}


def adjoint(a: Array) -> Array:
    return jnp.conj(a).mT


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def hermitian_from(a: Array, lower: bool) -> Array:
    """The Hermitian matrix that one triangle of `a` stands for. LAPACK reads no more."""
    half = jnp.tril(a, -1) if lower else jnp.triu(a, 1)
    return half + adjoint(half) + jnp.where(eye_like(a), cast(a.real, a.dtype), 0)


@hermitian_from.defjvp
def _hermitian_tangent(lower: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # torch's gradients share the credit between both triangles.
    return hermitian_from(primals[0], lower), (tangents[0] + adjoint(tangents[0])) / 2


def eye_like(a: Array, dtype: Any = np.bool_) -> Array:
    return jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=dtype), a.shape)


def _diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def _first_true(flags: Array) -> Array:
    """LAPACK's `info`: the first flagged position counting from 1, or 0."""
    return jnp.argmax(jnp.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(1, 0)]), -1).astype(np.int32)


def _batched_alike(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(m.shape[:-2] for m in matrices))
    return [jnp.broadcast_to(m, batch + m.shape[-2:]) for m in matrices]


@converter(aten._linalg_check_errors.default)
def check_errors(ctx: Context, info: Array, api_name: str, *, is_matrix: bool = True) -> None:
    reason = next((text for key, text in _FAILURES.items() if key in api_name), "It failed.")
    ctx.check(info == 0, torch.linalg.LinAlgError, f"{api_name}: {reason}")


def _triangular(a: Array, b: Array, lower: bool, **options: bool) -> Array:
    options.setdefault("left_side", True)
    return lax.linalg.triangular_solve(*_batched_alike(a, b), lower=lower, **options)


@converter(aten.linalg_solve_triangular.default, promote=True)
def solve_triangular(
    ctx: Context, a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool
) -> Array:
    return _triangular(a, b, not upper, left_side=left, unit_diagonal=unitriangular)


@converter(aten.triangular_solve.default)
def triangular_solve(
    ctx: Context, b: Array, a: Array, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[Array, Array]:
    a, b = _batched_alike(a, b)
    return _triangular(a, b, not upper, transpose_a=transpose, unit_diagonal=unitriangular), a


def _first_bad_minor(a: Array) -> Array:
    def eliminate(a: Array, k: Array) -> tuple[Array, Array]:
        column = lax.dynamic_slice_in_dim(a, k, 1, -1)
        pivot = lax.dynamic_slice_in_dim(column, k, 1, -2)
        return a - column * adjoint(column) / pivot, ~(pivot.real[..., 0, 0] > 0)

    _, bad = lax.scan(eliminate, a, jnp.arange(a.shape[-1]))
    return _first_true(jnp.moveaxis(bad, 0, -1))


@converter(aten.linalg_cholesky_ex.default)
def cholesky(ctx: Context, a: Array, *, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    a = hermitian_from(a, not upper)
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    failed = jnp.isnan(_diagonal(factor)).any(-1)
    info = jnp.zeros(failed.shape, np.int32)
    if a.size:
        # JAX reports a failure only as NaN, so a slow second pass finds where it happened.
        minor = lax.cond(failed.any(), _first_bad_minor, lambda _: info, lax.stop_gradient(a))
        info = jnp.where(failed, jnp.where(minor > 0, minor, a.shape[-1]), info)
    _check_if(ctx, check_errors, info, "torch.linalg.cholesky_ex")
    return adjoint(factor) if upper else factor, info


def _check_if(ctx: Context, wanted: bool, info: Array, api_name: str) -> None:
    if wanted:
        check_errors(ctx, info, api_name)


@converter(aten.cholesky.default)
def legacy_cholesky(ctx: Context, a: Array, upper: bool) -> Array:
    return cholesky(ctx, a, upper=upper, check_errors=True)[0]


@converter(aten.cholesky_solve.default, aten._cholesky_solve_helper.default)
def cholesky_solve(ctx: Context, b: Array, factor: Array, upper: bool) -> Array:
    factor = adjoint(factor) if upper else factor
    half = _triangular(factor, b, True)
    return _triangular(factor, half, True, transpose_a=True, conjugate_a=True)


@converter(aten.cholesky_inverse.default)
def cholesky_inverse(ctx: Context, factor: Array, upper: bool) -> Array:
    check_errors(ctx, _first_true(_diagonal(factor) == 0), "inverse")
    return cholesky_solve(ctx, eye_like(factor, factor.dtype), factor, upper)


def _lu(a: Array) -> tuple[Array, Array, Array]:
    """The packed factors, the pivots counting from 1, and `info`."""
    factors, pivots, _ = lax.linalg.lu(a)
    return factors, pivots + 1, _first_true(_diagonal(factors) == 0)


def _permutation(pivots: Array, size: Any) -> Array:
    if 0 in pivots.shape:
        return jnp.broadcast_to(jnp.arange(size, dtype=np.int32), (*pivots.shape[:-1], size))
    return lax.linalg.lu_pivots_to_permutation(pivots - 1, size)


def _unpivoted(ctx: Context, a: Any, *, pivot: bool = True, **_: Any) -> str | None:
    return None if pivot else "XLA has no LU without pivoting"


@converter(aten.linalg_lu_factor_ex.default, rejects=_unpivoted)
def lu_factor(ctx: Context, a: Array, *, pivot: bool, check_errors: bool) -> tuple[Array, ...]:
    factors, pivots, info = _lu(a)
    _check_if(ctx, check_errors, info, "torch.linalg.lu_factor_ex")
    return factors, pivots, info


@converter(aten.lu_unpack.default)
def lu_unpack(
    ctx: Context, factors: Array, pivots: Array, unpack_data: bool, unpack_pivots: bool
) -> tuple[Array, ...]:
    rows, rank = factors.shape[-2], jax.core.min_dim(*factors.shape[-2:])
    swaps = None
    if unpack_pivots:
        _check_pivots(ctx, pivots, rows)
        swaps = jnp.arange(rows)[:, None] == _permutation(pivots, rows)[..., None, :]
    lower = factors[..., :rank]
    lower = jnp.tril(lower, -1) + eye_like(lower, lower.dtype)
    return as_results(ctx, [swaps, lower, jnp.triu(factors[..., :rank, :])])


def _check_pivots(ctx: Context, pivots: Array, rows: Any) -> None:
    message = "Pivots must be between 1 and LU.size(-2) inclusive."
    ctx.check((pivots >= 1) & (pivots <= rows), RuntimeError, message)


@converter(aten.linalg_lu.default, rejects=_unpivoted)
def lu(ctx: Context, a: Array, *, pivot: bool) -> tuple[Array, ...]:
    return lu_unpack(ctx, *_lu(a)[:2], True, True)


def _lu_solve(factors: Array, pivots: Array, b: Array, left: bool, adjoined: bool) -> Array:
    if not left:
        return adjoint(_lu_solve(factors, pivots, adjoint(b), True, not adjoined))
    factors, order, b = _batched_alike(factors, _permutation(pivots, b.shape[-2])[..., None], b)
    if 0 in b.shape:
        return b
    if not adjoined:
        b = jnp.take_along_axis(b, order, -2, mode="clip")
        return _triangular(factors, _triangular(factors, b, True, unit_diagonal=True), False)
    flipped = {"transpose_a": True, "conjugate_a": True}
    b = _triangular(factors, b, False, **flipped)
    b = _triangular(factors, b, True, unit_diagonal=True, **flipped)
    return jnp.take_along_axis(b, jnp.argsort(order, -2), -2, mode="clip")


@converter(aten.linalg_lu_solve.default)
def lu_solve(
    ctx: Context, factors: Array, pivots: Array, b: Array, *, left: bool, adjoint: bool
) -> Array:
    _check_pivots(ctx, pivots, factors.shape[-2])
    return _lu_solve(factors, pivots, b, left, adjoint)


@converter(aten._linalg_solve_ex.default)
def solve(ctx: Context, a: Array, b: Array, *, left: bool, check_errors: bool) -> Sequence[Array]:
    factors, pivots, info = _lu(a)
    _check_if(ctx, check_errors, info, "torch.linalg.solve_ex")
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = _lu_solve(factors, pivots, b[..., None] if is_vector else b, left, False)
    return x[..., 0] if is_vector else x, factors, pivots, info


@converter(aten.linalg_inv_ex.default)
def inverse(ctx: Context, a: Array, *, check_errors: bool) -> tuple[Array, Array]:
    factors, pivots, info = _lu(a)
    _check_if(ctx, check_errors, info, "linalg.inv_ex")
    return _lu_solve(factors, pivots, eye_like(a, a.dtype), True, False), info


def _parity(pivots: Array, dtype: Any) -> Array:
    swaps = (pivots != jnp.arange(1, pivots.shape[-1] + 1)).sum(-1)
    return cast(1 - 2 * (swaps % 2), dtype)


def _determinant_factors(ctx: Context, a: Array) -> tuple[Array, Array]:
    """torch factors the transpose of a contiguous real matrix, and its gradients count on that."""
    spec = ctx.spec("A")
    return _lu(a.mT if spec.is_contiguous and not spec.dtype.is_complex else a)[:2]


@converter(aten._linalg_det.default)
def determinant(ctx: Context, a: Array) -> tuple[Array, ...]:
    factors, pivots = _determinant_factors(ctx, a)
    return _parity(pivots, a.dtype) * _diagonal(factors).prod(-1), factors, pivots


@converter(aten._linalg_slogdet.default)
def log_determinant(ctx: Context, a: Array) -> tuple[Array, ...]:
    factors, pivots = _determinant_factors(ctx, a)
    diagonal = _diagonal(factors)
    signs = jnp.where(jnp.isnan(diagonal), 0, jnp.sign(diagonal))
    sign = _parity(pivots, a.dtype) * signs.prod(-1)
    return sign, jnp.log(jnp.abs(diagonal)).sum(-1), factors, pivots
