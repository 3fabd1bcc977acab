"""Between torch's (batch, channel, *space) and (batch, *space, channel)."""

from __future__ import annotations

from jax import Array, lax


def last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def first_order(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def channels_last(x: Array) -> Array:
    return lax.transpose(x, last_order(x.ndim))


def channels_first(x: Array) -> Array:
    return lax.transpose(x, first_order(x.ndim))
