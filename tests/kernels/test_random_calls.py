"""Each kernel, on random shapes, against eager and against the converter that defines its op."""

import random

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.helpers import compile_strict, on_xla
from tests.kernels.builds import BUILDS, Build
from tests.kernels.cases import FAMILIES, integer_rows, nibbles
from torch2xla.compiler.cache import library
from torch2xla.kernels.calls import Call
from torch2xla.options import Options

QUICK_SEEDS, SLOW_SEEDS, REPLAYED_SEEDS = range(2), range(2, 20), range(100, 104)
# As a share of a result's largest entry.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)


def outcome(function, inputs, has_gradients):
    inputs = [x.requires_grad_(has_gradients and x.is_floating_point()) for x in inputs]
    results = pytree.tree_leaves(function(*inputs))
    if not has_gradients:
        return results
    generator = torch.Generator().manual_seed(0)
    tangents = [torch.randn(y.shape, generator=generator).to(y) for y in results]
    tracked = [x for x in inputs if x.requires_grad]
    return [*results, *torch.autograd.grad(results, tracked, tangents, materialize_grads=True)]


def assert_close(actual, expected, has_kinks):
    for i, (x, y) in enumerate(zip(actual, expected, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if not y.is_floating_point():
            assert torch.equal(x, y)
            continue
        error, scale = (x.double() - y.double()).abs(), y.double().abs()
        limit = TOLERANCES[y.dtype] * max(scale.max().item(), 0.1)
        # In 16 bits, a sum may round to the other side of a clamp, which changes its gradient.
        worst = error.mean() if has_kinks and y.dtype != torch.float32 else error.max()
        assert worst <= limit, f"result {i}"


def check(family, seed, features, kernel_calls):
    """Even seeds have fixed sizes, and odd ones run at two sizes in padded programs."""
    case, is_padded = family(random.Random(seed)), bool(seed % 2)
    runs = [compile_strict(case.function, kernels=on) for on in (True, False)]
    first = case.inputs(0)
    for inputs in [case.inputs(3), case.inputs(2)] if is_padded else [first]:
        for x, other in zip(inputs, first, strict=True):
            for dim in range(x.ndim):
                if x.shape[dim] != other.shape[dim]:
                    torch._dynamo.maybe_mark_dynamic(x, dim)
        run = lambda function: outcome(function, inputs, case.has_gradients)  # noqa: B023, E731
        with on_xla():
            actual, defined = map(run, runs)
        assert_close(actual, run(case.function), case.has_gradients)
        assert_close(actual, defined, case.has_gradients)
    lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability())
    lacks = {integer_rows: not features.has_byte_products, nibbles: features.lanes != lanes}
    assert lacks.get(family) or case.kernels <= {call.name for call in kernel_calls}


@each_family
@pytest.mark.parametrize(
    "seed", [*QUICK_SEEDS, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW_SEEDS)]
)
def test_in_a_program(family, seed, kernel_calls):
    check(family, seed, library.load(Options()), kernel_calls)


@pytest.fixture(scope="module", params=BUILDS)
def build(request, tmp_path_factory):
    return Build(request.param, tmp_path_factory.mktemp("build"))


@pytest.mark.slow
@each_family
@pytest.mark.parametrize("seed", REPLAYED_SEEDS)
def test_in_another_build(build, family, seed, monkeypatch):
    calls = []
    monkeypatch.setattr(library, "features", lambda options: build.features)
    monkeypatch.setattr(Call, "run", lambda call: calls.append(call) or build.run(call))
    check(family, seed, build.features, calls)
