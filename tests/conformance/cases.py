"""Chooses an entry's samples for each check, and finds what eager makes of them."""

import itertools
import random
import traceback
from dataclasses import dataclass
from functools import cache

import torch

from tests.conformance import sizes
from tests.conformance.compare import Outcome, observe
from tests.conformance.plan import SYMBOLIC, fixed_form, has_gradient
from tests.conformance.samples import Sample


@dataclass
class Call:
    sample: Sample
    expected: Outcome


@dataclass
class Case:
    check: str
    # One for each size.
    calls: list[Call]


def _copied(out):
    """A returned view is rebuilt in PyTorch, but its clone has to come from XLA."""
    if isinstance(out, (tuple, list)):
        return tuple(_copied(part) for part in out)
    return out.clone() if isinstance(out, torch.Tensor) else out


def call_all(calls):
    return [_copied(fn(*args, **kwargs)) for fn, args, kwargs in calls]


def run(entry, caller, samples, check):
    """The Outcome of each sample. `caller` is `call_all`, compiled or not."""
    with torch.set_grad_enabled(has_gradient(check)):
        outputs = caller([(s.fn, s.args, s.kwargs) for s in samples])
        return observe(entry.name, samples, outputs, has_gradient(check))


def _random_state(device):
    return torch.cat([m.get_rng_state() for m in (torch, *[torch.cuda] * (device == "cuda"))])


def _is_refusal(error):
    """Whether it came from the op or from autograd, and not from a fault in this harness."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = (call_all.__code__, torch.Tensor.backward.__code__)
    return not isinstance(error, MemoryError) and any(frame.f_code in callers for frame in frames)


def eager(entry, sample, check):
    """Eager's Outcome, or None if eager itself refuses the sample."""
    state = _random_state(entry.device)
    try:
        (outcome,) = run(entry, call_all, [sample], check)
    except Exception as error:
        if _is_refusal(error):
            return None
        raise
    outcome.random = not torch.equal(state, _random_state(entry.device))
    return outcome


def _case(entry, check, samples):
    calls = [Call(sample, eager(entry, sample.copy(), check)) for sample in samples]
    return Case(check, calls) if all(call.expected for call in calls) else None


def _at_two_sizes(entry, check, samples, seed):
    chooser, varied = random.Random(f"{entry.name} {check} {seed}"), set()
    for sample in samples:
        found = sizes.variations(sample, chooser, varied)
        for variation, other in ((v, n) for v in found for n in sizes.neighbours(v.length)):
            pair = [sizes.resized(sample, variation, n) for n in (variation.length, other)]
            # A resize that grows its input shows whatever the memory held.
            grows = entry.name == "resize_" and other < variation.length
            if not grows and (case := _case(entry, check, pair)):
                varied.update(variation.dims[0])
                yield case
                break


def choose(entry, checks, seed, limits):
    """{check: its cases}. A check with no limit takes every sample."""
    samples = cache(lambda check: entry.samples(check, seed))
    chosen = {}
    for check in checks:
        if check in SYMBOLIC:
            cases = _at_two_sizes(entry, check, samples(fixed_form(check)), seed)
        else:
            cases = filter(None, (_case(entry, check, [sample]) for sample in samples(check)))
        chosen[check] = list(itertools.islice(cases, limits.get(check)))
    return chosen
