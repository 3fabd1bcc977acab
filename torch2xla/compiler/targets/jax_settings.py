"""The user's JAX settings that would break our programs, and which are set aside for them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import jax


def are_unusual() -> bool:
    config = jax.config
    return config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs  # type: ignore[attr-defined]


@contextmanager
def usual() -> Iterator[None]:
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False), jax.set_mesh(None):
        yield


@contextmanager
def for_transfers() -> Iterator[None]:
    with jax.enable_x64(True), jax.transfer_guard("allow"):
        yield
