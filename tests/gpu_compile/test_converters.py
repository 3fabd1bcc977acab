"""A sample of each entry of op_db, and each case of the layer tests, compiles for an H100."""

import warnings

import pytest

import torch2xla
from tests.conformance.cases import call_all, choose
from tests.conformance.expected import failure_reason
from tests.converters.layers.cases import CASES
from tests.gpu_compile.common import needs_compiler

pytestmark = [needs_compiler, pytest.mark.slow]

# Samples share a program, since much of a compile's cost does not depend on its size.
GROUPS = 24


def refusals(calls):
    """By name, why each call does not compile by itself."""
    try:
        with warnings.catch_warnings(action="ignore"):
            plan = torch2xla.plan(call_all, (list(calls.values()),), fullgraph=True, strict=True)
        assert plan.programs
        return {}
    except Exception as error:
        if len(calls) == 1:
            is_idle = "No part of this call" in str(error)  # it gives a size, or a constant
            return {} if is_idle else dict.fromkeys(calls, str(error)[:400])
    named = list(calls.items())
    half = len(named) // 2
    return refusals(dict(named[:half])) | refusals(dict(named[half:]))


def first_sample(entry):
    """With gradients if it can be."""
    if failure_reason(entry.name, "float32"):
        return None
    for check in ("gradient", "float32", "int64", "complex64", "bool"):
        if check in entry.checks() and not failure_reason(entry.name, check):
            for case in choose(entry, [check], 0, {check: 1})[check]:
                sample = case.calls[0].sample
                return sample.fn, sample.args, sample.kwargs
    return None


@pytest.mark.parametrize("group", range(GROUPS))
def test_op_db(group):
    from tests.conformance.samples import Operator, entries  # which takes seconds

    operators = [entry for entry in entries().values() if isinstance(entry, Operator)]
    with warnings.catch_warnings(action="ignore"):
        calls = {entry.name: first_sample(entry) for entry in operators[group::GROUPS]}
    calls = {name: call for name, call in calls.items() if call is not None}
    assert len(calls) > 10 and refusals(calls) == {}


@pytest.mark.parametrize("group", range(4))
def test_layers(group):
    def tracked(x, grad):
        return x.detach().requires_grad_(grad and (x.is_floating_point() or x.is_complex()))

    calls = {
        name: (fn, [tracked(x, grad) for x in args], {})
        for name, (fn, args, grad) in list(CASES.items())[group::4]
    }
    assert calls and refusals(calls) == {}
