"""Private JAX names, and the differences between supported JAX versions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import config
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import pxla
from jax._src.interpreters.partial_eval import dce_jaxpr
from jax._src.xla_bridge import backends_are_initialized as has_started
from jax.extend.core import ClosedJaxpr, jaxprs_in_params
from jaxlib import _jax as native

# The public form of cuDNN's attention rounds the log-sum-exp to 16 bits.
__all__ = ["cudnn", "has_started"]

# Unlike jax.dlpack.from_dlpack, these keep 64-bit dtypes whatever the user's settings, and take
# 7 microseconds in place of 110.
to_dlpack_capsule = native.buffer_to_dlpack_managed_tensor


def from_dlpack_capsule(capsule: Any, device: jax.Device, stream: int | None) -> jax.Array:
    return native.dlpack_managed_tensor_to_buffer(capsule, device, stream, False)


@contextmanager
def short_locations() -> Iterator[None]:
    """Leaves our own Python frames out of lowered programs, where they only cost time."""
    with config.traceback_in_locations_limit(0):
        yield


def lower(traced: jax.stages.Traced) -> jax.stages.Lowered:
    lowered = traced.lower()
    # In JAX 0.12 this cache's entry holds its own weak key, and so the program, for good.
    pxla._dce_jaxpr.evict_weakref(traced.jaxpr)
    return lowered


def last_output_only(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The part of a traced function that computes its last output, with the same inputs."""
    wanted = [False] * (len(closed.out_avals) - 1) + [True]
    return ClosedJaxpr(dce_jaxpr(closed.jaxpr, wanted, instantiate=True)[0], closed.consts)


def primitive_names(jaxpr: Any) -> set[str]:
    names = {equation.primitive.name for equation in jaxpr.eqns}
    inner = (body for equation in jaxpr.eqns for body in jaxprs_in_params(equation.params))
    return names.union(*map(primitive_names, inner))
