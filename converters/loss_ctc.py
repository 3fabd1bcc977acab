"""Connectionist temporal classification, as scans over time.

Only the overloads that take lengths as lists are here. With lengths in tensors, torch gives the
op a size that depends on data, and never puts it in a graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.windows import pad_axis

Ints = Sequence[int]


def _states(targets: Array, lengths: Ints, blank: int, width: int) -> tuple[Array, np.ndarray]:
    """Each row's labels with blanks around them, and which of the `width` states it has."""
    counts = np.asarray(lengths)[:, None]
    states = jnp.full((len(lengths), width), blank, np.int32)
    if width > 1:
        if targets.ndim == 1:
            positions = np.cumsum(counts, 0) - counts + np.arange(width // 2)
            targets = jnp.take(targets, positions.astype(np.int32), mode="clip")
        labels = jnp.where(np.arange(width // 2) < counts, targets[:, : width // 2], blank)
        states = states.at[:, 1::2].set(labels.astype(np.int32))
    return states, np.arange(width) <= 2 * counts


def _emissions(log_probs: Array, states: Array, exists: np.ndarray) -> Array:
    return jnp.where(exists, jnp.take_along_axis(log_probs, states[None], 2, mode="clip"), -np.inf)


def _log_sum(*terms: Array) -> Array:
    # Written out so that states which cannot be reached get a zero gradient, not NaN.
    top = lax.stop_gradient(reduce(lax.max, terms))
    unreached = top == -np.inf
    total = sum(jnp.exp(term - jnp.where(unreached, 0, top)) for term in terms)
    return jnp.where(unreached, -np.inf, jnp.log(jnp.where(unreached, 1, total)) + top)


def _paths(
    emissions: Array, states: Array, start: np.ndarray, lengths: Ints, reverse: bool
) -> tuple[Array, Array]:
    """The alpha recursion, or in reverse the beta one: the last scores and those of every step."""

    def moved(x: Array, by: int, fill: float) -> Array:
        by = -by if reverse else by
        return pad_axis(x, 1, by, -by, fill)

    may_skip = states != moved(states, 2, -1) if states.shape[1] > 1 else False

    def step(scores: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        emission, live = inputs
        terms = [scores, moved(scores, 1, -np.inf)]
        if states.shape[1] > 1:
            terms.append(jnp.where(may_skip, moved(scores, 2, -np.inf), -np.inf))
        new = _log_sum(*terms) + emission
        return jnp.where(live, new, scores), jnp.where(live, new, -np.inf)

    live = np.arange(emissions.shape[0])[:, None, None] < np.asarray(lengths)[:, None]
    first = jnp.asarray(np.where(start, 0, -np.inf), emissions.dtype)
    return lax.scan(step, first, (emissions, live), reverse=reverse)


@converter(aten._ctc_loss.default)
def ctc_loss(
    ctx: Context,
    log_probs: Array,
    targets: Array,
    input_lengths: Ints,
    target_lengths: Ints,
    blank: int,
    zero_infinity: bool,
) -> tuple[Array, Array]:
    width = ctx.out[1].shape[2]
    states, exists = _states(targets, target_lengths, blank, width)
    start = exists & (np.arange(width) == 0)
    last, alpha = _paths(_emissions(log_probs, states, exists), states, start, input_lengths, False)
    rows, ends = np.arange(len(target_lengths)), 2 * np.asarray(target_lengths)
    total = _log_sum(last[rows, ends], jnp.where(ends > 0, last[rows, ends - 1], -np.inf))
    return -total, alpha.swapaxes(0, 1)


@converter(aten._ctc_loss_backward.default)
def ctc_loss_backward(
    ctx: Context,
    grad: Array,
    log_probs: Array,
    targets: Array,
    input_lengths: Ints,
    target_lengths: Ints,
    loss: Array,
    alpha: Array,
    blank: int,
    zero_infinity: bool,
) -> Array:
    steps, _, classes = log_probs.shape
    states, exists = _states(targets, target_lengths, blank, alpha.shape[2])
    emissions = _emissions(log_probs, states, exists)
    end = np.arange(alpha.shape[2]) == 2 * np.asarray(target_lengths)[:, None]
    _, beta = _paths(emissions, states, end, input_lengths, True)
    shares = jnp.where(exists, jnp.exp(alpha.swapaxes(0, 1) + beta + loss[:, None] - emissions), 0)
    by_class = jax.vmap(lambda s, labels: jax.ops.segment_sum(s.T, labels, classes).T, (1, 0), 1)
    # torch adds the probabilities, which the gradient of the log_softmax before it cancels.
    result = (jnp.exp(log_probs) - by_class(shares, states)) * grad[:, None]
    impossible = (loss == np.inf)[:, None]
    result = jnp.where(impossible, 0 if zero_infinity else np.nan, result)
    live = np.arange(steps)[:, None, None] < np.asarray(input_lengths)[:, None]
    return jnp.where(live, result, 0)
