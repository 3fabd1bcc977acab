"""Seeded property tests against eager, at the sizes and values that op_db leaves out."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, event, given, settings
from hypothesis import strategies as st
from torch._dynamo.exc import BackendCompilerFailed

from tests.converters.operators.checks import EXACT, assert_all_match
from torch2xla.errors import CompileError

# XLA changes kernels at around 4,096 elements.
SHAPES = [(0,), (3, 0), (0, 5), (1,), (7, 5), (4099,), (3, 4097), (4200, 2), (17, 16, 33)]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]

depths = pytest.mark.parametrize("examples", [3, pytest.param(60, marks=pytest.mark.slow)])


def for_all(examples, *strategies):
    """Runs the decorated check at once. Shrinking is off, since each attempt compiles."""
    seeded = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda check: seeded(given(st.tuples(*strategies))(lambda drawn: check(*drawn)))()


@st.composite
def tensors(draw, dtypes):
    """Small whole numbers, whose sums are exact in any order, with a few extreme values."""
    shape, dtype = draw(st.sampled_from(SHAPES[::-1])), draw(st.sampled_from(dtypes))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    x = torch.randint(-3, 4, shape, generator=generator).to(dtype)
    if dtype.is_floating_point:
        extremes = [torch.nan, torch.inf, -torch.inf, -0.0]
    else:
        extremes = [torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1]
    for value in draw(st.lists(st.sampled_from(extremes), min_size=1, max_size=3)):
        if x.numel():
            x.view(-1)[torch.randint(x.numel(), (), generator=generator)] = value
    return x


def that_eager_accepts(functions, *args):
    def accepts(name, fn):
        try:
            fn(*args)
        except (IndexError, RuntimeError):
            event("left out, since eager refuses it", name)
            return False
        return True

    return {name: fn for name, fn in functions.items() if accepts(name, fn)}


def reductions(dim):
    return {
        "sums": lambda x: (x.sum(dim), x.nansum(dim), x.cumsum(dim), x.count_nonzero(dim)),
        "truth": lambda x: (x.any(dim), x.all(dim)),
        "extremes": lambda x: (x.amax(dim), x.amin(dim), x.argmax(dim), *x.min(dim)),
        "whole": lambda x: (x.max(), x.argmin()),
        "running": lambda x: tuple(x.cummin(dim)),
        "mean": lambda x: x.mean(dim),
        "variance": lambda x: x.var(dim),
        "logsumexp": lambda x: x.float().logsumexp(dim),
        "fused": lambda x: (x.clamp(0, 2).sum(dim), x.maximum(x.flip(0)).sum(dim)),
        "sort": lambda x: tuple(x.sort(dim=dim, descending=True, stable=True)),
        "ranks": lambda x: (x.topk(2, dim).values, x.median(dim).values),
    }


@depths
@pytest.mark.parametrize("dtypes", [FLOATS, INTEGERS], ids=["floats", "integers"])
def test_reductions(examples, dtypes):
    @for_all(examples, tensors(dtypes), st.sampled_from([-1, 0]))
    def check(x, dim):
        assert_all_match(that_eager_accepts(reductions(dim), x), x)


@depths
def test_integer_arithmetic_wraps_as_in_eager(examples):
    functions = {
        "ring": lambda a, b: (a + b, a - b, a * b, -a, a.abs(), a**3),
        "division": lambda a, b: (a // (b | 1), a % (b | 1), a.fmod(b | 1)),
        "bits": lambda a, b: (a & b, a ^ ~b, a << b, a >> b),
        "order": lambda a, b: (a < b, a.minimum(b), a.sign(), a + 1 > a),
        "casts": lambda a, b: (a.float(), a.to(torch.int16), a.bool()),
    }

    @for_all(examples, tensors(INTEGERS))
    def check(x):
        assert_all_match(functions, x, x.roll(1), **EXACT)


VIEWS = {
    "transpose": lambda x: x.transpose(0, -1),
    "tail": lambda x: x[1:],
    "head": lambda x: x[..., :-1],
    "steps": lambda x: x[..., ::2],
    "row": lambda x: x[-1] if x.ndim > 1 and len(x) else x,
    "unsqueeze": lambda x: x[None],
    "diagonal": lambda x: x.diagonal(1, -2, -1) if x.ndim > 1 else x,
    "split": lambda x: x.chunk(2, -1)[-1],
    "flatten": lambda x: x.view(-1) if x.is_contiguous() else x,
}
WRITES = {
    "add": lambda x: x.add_(3),
    "scale": lambda x: x.mul_(-2),
    "fill": lambda x: x.fill_(7),
    "reverse": lambda x: x.copy_(x.flip(-1)),
    "shift": lambda x: x[1:].copy_(x[:-1].clone()),
    "mask": lambda x: x.masked_fill_(x % 3 == 0, 1),
    "index": lambda x: x.index_fill_(0, torch.arange(len(x))[:1], 5),
}


@pytest.mark.parametrize("examples", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_chains_of_views_and_writes(examples):
    views = st.lists(st.sampled_from(list(VIEWS)), min_size=1, max_size=3)
    steps = st.lists(st.tuples(views, st.sampled_from(list(WRITES))), min_size=2, max_size=4)

    @for_all(examples, steps, st.sampled_from([(6, 5), (3, 4, 5), (70, 64)]), st.booleans())
    def check(steps, shape, on_input):
        def fn(x):
            base, seen = x if on_input else x * 2, []
            for names, write in steps:
                view = base
                for name in names:
                    view = VIEWS[name](view)
                WRITES[write](view)
                seen.append(view + 0)
            return seen, base.reshape(1, -1) + 0

        x = torch.arange(torch.Size(shape).numel()).view(shape)
        try:
            assert_all_match({"chain": fn}, x, **EXACT)
        except CompileError:  # AOTAutograd loses track of the strides in a few chains
            event("left out, since aot_eager cannot trace it")
            with pytest.raises(BackendCompilerFailed):
                torch.compile(fn, backend="aot_eager")(x)
