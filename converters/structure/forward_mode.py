"""Ops that only forward-mode differentiation emits, as under `torch.func.jvp`."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from torch2xla.converters.context import Context
from torch2xla.converters.registry import aten, converter


@converter(aten._new_zeros_with_same_feature_meta.default)
def zero_tangent(ctx: Context, *_: Any, **__: Any) -> Array:
    return jnp.zeros(ctx.out.shape, ctx.out.dtype)
