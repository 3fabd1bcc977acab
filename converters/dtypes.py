"""torch dtypes as JAX dtypes, and casts by torch's rules."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch2xla._compat import _torch

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)
JAX_DTYPES: dict[torch.dtype, np.dtype] = {getattr(torch, n): jnp.dtype(n) for n in _NAMES.split()}
TORCH_DTYPES: dict[np.dtype, torch.dtype] = {v: k for k, v in JAX_DTYPES.items()}


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """The backend lowers in 64-bit mode. Under a user's own `jit`, this may narrow to 32 bits."""
    return jax.dtypes.canonicalize_dtype(JAX_DTYPES[dtype])


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A contiguous copy. It goes through bytes, as NumPy has no bfloat16 or float8 for torch."""
    with _torch.neutral_dispatch():
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(tensor.shape).copy_(tensor.detach())
        return flat.view(torch.uint8).numpy().view(JAX_DTYPES[tensor.dtype]).reshape(tensor.shape)


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_complex(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def widened(dtype: Any) -> np.dtype:
    """The dtype that torch computes in: float32 for narrower floats."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if dtype.itemsize < 4 and is_float(dtype) else dtype


def widen(x: Array) -> Array:
    return cast(x, widened(x.dtype))


def cast(x: Any, dtype: Any) -> Array:
    """An array or a Python number as an array of `dtype`, as `Tensor.to` would give it."""
    dtype = np.dtype(dtype)
    if isinstance(x, (bool, int, float, complex)):
        return _constant(x, dtype)
    if not hasattr(x, "dtype"):  # a symbolic size
        x = jnp.asarray(x)
    if x.dtype == dtype:
        return x
    if dtype == np.bool_:
        return x != 0
    if x.dtype == np.bool_ and is_float(dtype):
        # XLA would turn a product with the converted value into a selection, and lose a NaN.
        return lax.select(x, lax.full_like(x, 1, dtype), lax.full_like(x, 0, dtype))
    if is_complex(x.dtype) and not is_complex(dtype):
        x = lax.real(x)
    if is_float(x.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:
        # torch wraps out-of-range values through a wide integer; XLA would saturate.
        x = lax.convert_element_type(x, jax_dtype(torch.int64))
    return lax.convert_element_type(x, dtype)


def _constant(number: complex, dtype: np.dtype) -> Any:
    if isinstance(number, complex) and dtype.kind not in "cb":
        number = number.real
    if type(number) is int and dtype.kind == "i" and dtype == jax_dtype(torch.int64):
        # Where int64 is narrowed, its limits must stay limits and not wrap to 0 and -1.
        number = min(max(number, np.iinfo(dtype).min), np.iinfo(dtype).max)
    with np.errstate(all="ignore"):
        return jnp.asarray(np.asarray(number).astype(dtype))
