"""The options that XLA compiles a program with, before the user's own."""

from __future__ import annotations

from typing import Any

from torch2xla import _jax
from torch2xla.converters import Target

# XLA allocates its temporaries on every call. glibc reuses blocks under 32 MiB, and maps larger
# ones afresh, at a page fault for each 4 KiB.
HEAP_BYTES = 30 * 2**20


def default_options(closed_jaxpr: Any, target: Target) -> dict[str, Any]:
    # By default XLA skips roundings such as float32 -> bfloat16 -> float32, which eager makes.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    # XLA prints a warning for each value that does not fit a heap.
    if target.platform == "cpu" and _largest_value(closed_jaxpr.jaxpr) <= HEAP_BYTES:
        options["xla_multiheap_size_constraint_per_heap"] = HEAP_BYTES
    return options


def _largest_value(jaxpr: Any) -> int:
    """In bytes, and no narrower than float32, to which the CPU widens."""
    values = (v.aval for e in _jax.equations(jaxpr) for v in (*e.invars, *e.outvars))
    return max((v.size * max(v.dtype.itemsize, 4) for v in values if hasattr(v, "size")), default=0)
