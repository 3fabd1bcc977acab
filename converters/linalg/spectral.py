"""QR, eigenvalue and singular value decompositions, and functions of a matrix."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast
from torch2xla.converters.linalg.matmul import contract
from torch2xla.converters.linalg.solve import adjoint, eye_like, hermitian_from
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.results import as_results
from torch2xla.converters.spatial.windows import pad_axis

# With the norm scaled to at most 1, this many Taylor terms reach float64's precision.
_TAYLOR_TERMS = 18
_MAX_SQUARINGS = 64


def _matmul(a: Array, b: Array) -> Array:
    return cast(contract(a, b, "highest"), a.dtype)


@converter(aten.linalg_qr.default)
def qr(ctx: Context, a: Array, mode: str) -> tuple[Array, ...]:
    return as_results(ctx, lax.linalg.qr(a, full_matrices=mode == "complete"))


@converter(aten.geqrf.default)
def geqrf(ctx: Context, a: Array) -> tuple[Array, ...]:
    if 0 in a.shape:
        return as_results(ctx, [])
    reflectors, taus = jnp.linalg.qr(a, mode="raw")
    return reflectors.mT, taus


@converter(aten.linalg_householder_product.default)
def householder_product(ctx: Context, reflectors: Array, taus: Array) -> Array:
    if 0 in reflectors.shape or 0 in taus.shape:
        return eye_like(reflectors, reflectors.dtype)
    return lax.linalg.householder_product(reflectors, taus)


@converter(aten.ormqr.default)
def ormqr(
    ctx: Context, reflectors: Array, taus: Array, other: Array, left: bool, transpose: bool
) -> Array:
    rows, columns = reflectors.shape[-2:]
    q = householder_product(ctx, pad_axis(reflectors, reflectors.ndim - 1, 0, rows - columns), taus)
    q = adjoint(q) if transpose else q
    return _matmul(q, other) if left else _matmul(other, q)


def _eigh(a: Array, lower: bool = True) -> tuple[Array, Array]:
    if 0 in a.shape:
        return jnp.zeros(a.shape[:-1], a.real.dtype), a
    vectors, values = lax.linalg.eigh(hermitian_from(a, lower), lower=lower, symmetrize_input=False)
    return values, vectors


@converter(aten._linalg_eigh.default)
def eigh(ctx: Context, a: Array, uplo: str, compute_v: bool) -> tuple[Array, ...]:
    return as_results(ctx, _eigh(a, uplo.upper() == "L"))


def _eig(ctx: Context, a: Array, vectors: bool) -> list[Array]:
    finite = jnp.isfinite(a)
    ctx.check(finite, RuntimeError, "torch.linalg.eig: input should not contain infs or NaNs.")
    return lax.linalg.eig(
        jnp.where(finite, a, 0), compute_left_eigenvectors=False, compute_right_eigenvectors=vectors
    )


def _on_tpu(ctx: Context, a: Any) -> str | None:
    return "XLA has no general eigensolver for a TPU" if ctx.platform == "tpu" else None


@converter(aten.linalg_eig.default, rejects=_on_tpu)
def eig(ctx: Context, a: Array) -> tuple[Array, ...]:
    return as_results(ctx, [] if 0 in a.shape else _eig(ctx, a, True))


@converter(aten._linalg_eigvals.default, aten.linalg_eigvals.default, rejects=_on_tpu)
def eigvals(ctx: Context, a: Array) -> Array:
    return jnp.zeros(ctx.out.shape, ctx.out.dtype) if 0 in a.shape else _eig(ctx, a, False)[0]


def _checked_for_svd(ctx: Context, a: Array) -> Array:
    message = (
        "linalg.svd: The algorithm failed to converge because the input matrix contained "
        "non-finite values."
    )
    finite = jnp.isfinite(a)
    ctx.check(finite, torch.linalg.LinAlgError, message)
    # LAPACK may never return from an infinity.
    return jnp.where(finite, a, 0)


@converter(aten._linalg_svd.default)
def svd(
    ctx: Context, a: Array, full_matrices: bool, compute_uv: bool, *, driver: str | None
) -> tuple[Array, ...]:
    a = _checked_for_svd(ctx, a)
    if not compute_uv:
        return as_results(ctx, [None, lax.linalg.svd(a, compute_uv=False), None])
    return as_results(ctx, lax.linalg.svd(a, full_matrices=full_matrices, compute_uv=True))


@converter(aten.linalg_pinv.atol_rtol_tensor)
def pseudo_inverse(
    ctx: Context, a: Array, *, atol: Array | None, rtol: Array | None, hermitian: bool
) -> Array:
    if 0 in a.shape:
        return a.mT
    if hermitian:
        values, u = _eigh(a)
        vh = adjoint(u)
    else:
        u, values, vh = lax.linalg.svd(_checked_for_svd(ctx, a), full_matrices=False)
    floor = cast(0 if atol is None else atol, values.dtype)
    if rtol is None:
        rtol = jnp.where(floor > 0, 0, np.finfo(values.dtype).eps * max(a.shape[-2:]))
    cutoff = jnp.maximum(floor, cast(rtol, values.dtype) * jnp.abs(values).max(-1))
    kept = jnp.abs(values) > cutoff[..., None]
    inverted = jnp.where(kept, 1 / jnp.where(kept, values, 1), 0)
    return _matmul(adjoint(vh) * inverted[..., None, :], adjoint(u))


@converter(aten.linalg_polar.default)
def polar(ctx: Context, a: Array) -> tuple[Array, Array]:
    u, values, vh = lax.linalg.svd(_checked_for_svd(ctx, a), full_matrices=False)
    stretch = _matmul(adjoint(vh) * values[..., None, :], vh)
    return _matmul(u, vh), (stretch + adjoint(stretch)) / 2


@converter(aten.linalg_matrix_sqrth.default)
def hermitian_sqrt(ctx: Context, a: Array) -> Array:
    values, vectors = _eigh(a)
    root = _matmul(vectors * jnp.sqrt(jnp.maximum(values, 0))[..., None, :], adjoint(vectors))
    return (root + adjoint(root)) / 2


@converter(aten.linalg_matrix_exp.default, promote=True)
def matrix_exp(ctx: Context, a: Array) -> Array:
    if 0 in a.shape or a.shape[-1] == 1:
        return jnp.exp(a)
    # Scaling and squaring. JAX's expm scales too little for float32, and gives up above 2**18.
    norm = lax.stop_gradient(jnp.abs(a).sum(-2, keepdims=True).max(-1, keepdims=True))
    squarings = jnp.clip(jnp.ceil(jnp.log2(norm)), 0, _MAX_SQUARINGS).astype(np.int32)
    a = a * jnp.ldexp(jnp.ones_like(norm), -squarings)
    identity = eye_like(a, a.dtype)

    def add_term(total: Array, k: Array) -> tuple[Array, None]:
        return identity + _matmul(a, total) / cast(k, norm.dtype), None

    def square(total: Array, i: Array) -> tuple[Array, None]:
        due = i < squarings
        return lax.cond(
            due.any(), lambda t: jnp.where(due, _matmul(t, t), t), lambda t: t, total
        ), None

    total, _ = lax.scan(add_term, identity, jnp.arange(_TAYLOR_TERMS, 0, -1))
    return lax.scan(square, total, jnp.arange(_MAX_SQUARINGS))[0]
