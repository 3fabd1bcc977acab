"""Runs one entry's checks, and gives a record of each."""

import itertools
import warnings
from dataclasses import dataclass
from functools import cache

import torch
from torch._dynamo import config as dynamo_config

import torch2xla
from tests.conformance.compare import Outcome, difference, observe
from tests.conformance.plan import MODULE_SAMPLES, OP_SAMPLES, SAMPLES_PER_GRAPH, is_module
from tests.conformance.samples import Sample
from torch2xla.backend import xla_jax

STRICT = {"backend": xla_jax, "fullgraph": True, "options": {"strict": True, "cache_dir": False}}
DEFAULT = {"backend": xla_jax, "options": {"cache_dir": False}}
STOCK = {"backend": "aot_eager"}


@dataclass
class Case:
    sample: Sample
    expected: Outcome


def _copied(out):
    """A returned view is rebuilt in PyTorch, but its clone has to come from XLA."""
    if isinstance(out, (tuple, list)):
        return tuple(_copied(part) for part in out)
    return out.clone() if isinstance(out, torch.Tensor) else out


def _call_all(calls):
    return [_copied(fn(*args, **kwargs)) for fn, args, kwargs in calls]


def _run(entry, call_all, samples, gradient):
    with torch.set_grad_enabled(gradient):
        outputs = call_all([(s.fn, s.args, s.kwargs) for s in samples])
        return observe(entry.name, samples, outputs, gradient)


def _eager(entry, sample, check):
    """Eager's Outcome, or None if eager itself refuses the sample."""
    state = torch.get_rng_state()
    try:
        (outcome,) = _run(entry, _call_all, [sample], check == "gradient")
    except Exception:
        return None
    outcome.random = not torch.equal(state, torch.get_rng_state())
    return outcome


def _cases(entry, check, seed, limit):
    cases = (Case(s, _eager(entry, s.copy(), check)) for s in entry.samples(check, seed))
    return list(itertools.islice((case for case in cases if case.expected), limit))


def _compile_and_compare(entry, batch, how):
    """The failures among (check, case) pairs that share one graph, as {check: (status, detail)}."""
    torch.compiler.reset()
    before = torch2xla.stats().torch_calls
    compiled = torch.compile(_call_all, dynamic=False, **how)
    outcomes = _run(
        entry, compiled, [case.sample.copy() for _, case in batch], batch[0][0] == "gradient"
    )
    assert how is not STRICT or torch2xla.stats().torch_calls == before, "it ran in PyTorch"
    failures = {}
    for (check, case), outcome in zip(batch, outcomes, strict=True):
        in_double = cache(
            lambda case=case, check=check: _eager(entry, case.sample.in_double(), check)
        )
        if detail := difference(entry, check, outcome, case.expected, in_double):
            failures.setdefault(check, ("wrong", f"{detail} for {case.sample}"))
    return failures


def _attempt(entry, batch, how):
    try:
        return _compile_and_compare(entry, batch, how)
    except Exception as error:
        failure = ("error", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
    checks = dict.fromkeys(check for check, _ in batch)
    if len(checks) == 1:
        return dict.fromkeys(checks, failure)
    alone = (_attempt(entry, [pair for pair in batch if pair[0] == c], how) for c in checks)
    return {check: failure for failures in alone for check, failure in failures.items()}


def _failures(entry, cases, how):
    failures = {}
    for gradient in (False, True):
        pairs = [(c, case) for c in cases if (c == "gradient") == gradient for case in cases[c]]
        for start in range(0, len(pairs), SAMPLES_PER_GRAPH):
            batch = [
                pair for pair in pairs[start : start + SAMPLES_PER_GRAPH] if pair[0] not in failures
            ]
            failures |= _attempt(entry, batch, how) if batch else {}
    return failures


def check_entry(entry, checks, seed=0, all_samples=False):
    """A record for each check. `status` is for strict=True, and `fallback` for default options."""
    limits = MODULE_SAMPLES if is_module(entry.name) else OP_SAMPLES
    # Without allow_rnn, Dynamo gives no backend a recurrent layer.
    with warnings.catch_warnings(), torch.random.fork_rng(), dynamo_config.patch(allow_rnn=True):
        warnings.simplefilter("ignore")
        cases = {c: _cases(entry, c, seed, None if all_samples else limits[c]) for c in checks}
        strict = _failures(entry, cases, STRICT)
        default = _failures(entry, {c: cases[c] for c in strict}, DEFAULT)
        stock = _failures(entry, {c: cases[c] for c in default}, STOCK)
    records = []
    for check, found in cases.items():
        status, detail = strict.get(check, ("pass" if found else "no samples", ""))
        record = {"entry": entry.name, "check": check, "status": status, "detail": detail}
        record |= {"samples": len(found), "random": sum(case.expected.random for case in found)}
        if check in strict:
            record["fallback"], record["fallback_detail"] = default.get(check, ("pass", ""))
            record["stock"] = stock.get(check, ("pass",))[0]
        records.append(record)
    return records
