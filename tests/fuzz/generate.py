"""The program of a seed."""

import math
from dataclasses import replace
from random import Random

import torch

from tests.fuzz.arithmetic import POINTWISE, PRODUCTS, REDUCTIONS
from tests.fuzz.delicate import DELICATE
from tests.fuzz.draft import Draft
from tests.fuzz.movement import INDEXING, REARRANGING, WRITES
from tests.fuzz.observe import observe
from tests.fuzz.program import make_arguments
from tests.fuzz.views import VIEWS

FAMILIES = {
    VIEWS: 7,
    WRITES: 3,
    POINTWISE: 3,
    REDUCTIONS: 3,
    DELICATE: 3,
    PRODUCTS: 2,
    INDEXING: 2,
    REARRANGING: 2,
}
# XLA changes kernels at 4,096 elements.
LARGE = (6_000, 60_000)


def _lengths(draft, typical):
    """A dynamic dimension's length in each call: mostly within one bucket, sometimes not."""
    top = max(8, 1 << (typical - 1).bit_length())
    lengths = range(top // 2 + 1 if top > 8 else 3, top + 1 + (top // 2) * draft.chance(0.15))
    return tuple(draft.random.sample(lengths, draft.calls))


def _first_dims(draft):
    rank = draft.one_of(1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8)
    sizes = [draft.one_of(1, 2, 2, 3, 4, *((5, 6, 12) if rank < 5 else ())) for _ in range(rank)]
    if draft.chance(0.3):
        goal, growing = draft.random.randint(*LARGE), draft.random.choices(range(rank), k=2)
        while math.prod(sizes) * 1.5 < goal:
            dim = draft.one_of(*growing)
            sizes[dim] += max(1, sizes[dim] // 3)
    dims = [draft.fixed(size) for size in sizes]
    if draft.calls > 1:
        for dim in draft.random.sample(range(rank), min(rank, draft.one_of(1, 1, 2, 2, 3))):
            dims[dim] = _lengths(draft, sizes[dim])
    return dims


def _add_step(draft, families):
    for _ in range(20):
        (family,) = draft.random.choices(families, [FAMILIES[f] for f in families])
        if any(draft.attempt(draft.one_of(*family)) for _ in range(3)):
            return True
    return False


def _draft(random, calls, backward):
    draft = Draft(random, calls, backward)
    if not draft.attempt(lambda d: d.values.append(d.new_input(_first_dims(d)))):
        return None
    # Symbolic tracing is slow, so those programs are shorter.
    steps = [list(FAMILIES)] * random.randint(2, 7 if calls == 1 else 5)
    # A program of views alone would leave XLA nothing to run.
    steps.insert(random.randint(1, len(steps)), [POINTWISE, REDUCTIONS, PRODUCTS])
    return draft.finish() if all(_add_step(draft, families) for families in steps) else None


def _eager_accepts(program, calls):
    """A write can spoil what an earlier step saved for backward, which shows only now."""
    try:
        for call in range(calls):
            observe(program.function(), make_arguments(program.inputs, call), program.order)
    except RuntimeError:
        return False
    return True


def generate(seed):
    random = Random(seed)
    calls, backward = random.choice((1, 1, 1, 2, 2, 3)), random.random() < 0.5
    order = 2 if backward and random.random() < 0.3 else 1
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        while True:
            program = _draft(random, calls, backward)
            if program and _eager_accepts(program := replace(program, order=order), calls):
                return program
