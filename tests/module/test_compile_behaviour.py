"""What torch.compile promises holds for this backend, with and without wrap."""

import re
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch2xla
from tests.helpers import counted, on_xla


def torch_compile(model, fullgraph=False, **options):
    return torch.compile(model, backend="xla_jax", fullgraph=fullgraph, options=options)


@pytest.fixture(params=[torch2xla.wrap, torch_compile], ids=["wrap", "compile"])
def compiled(request):
    return request.param


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return (x @ self.weight).sin()

    def generate(self, x):
        return self(self(x))


@pytest.fixture
def x():
    return torch.randn(2, 4, requires_grad=True)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "sin", "cos"):
            self.ops.append(func)
        return func(*args, **(kwargs or {}))


class InfraRecorder(Recorder):
    @classmethod
    def is_infra_mode(cls):
        return True


def test_dispatch_modes_see_each_op_once(compiled, x):
    def under(mode, model):
        with mode:
            torch.autograd.grad(model(x).sum(), x)
        return mode

    model = Model()
    fast = compiled(model)
    fast(x).sum().backward()
    for kind in (Recorder, InfraRecorder):
        under(kind(), fast)
        with torch._dynamo.config.patch(error_on_recompile=True):
            seen = under(kind(), fast).ops
        # A compiled backward computes every gradient, as .backward() does.
        assert seen[:3] == under(kind(), model).ops[:3] and len(seen) in (4, 5)

    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return counter.get_total_flops()

    assert flops(fast) == flops(model) > 0
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert fast(mode.from_tensor(x)).fake_mode is mode
    if torch.__version__ < "2.14" and compiled is torch_compile:
        torch.compiler.reset()  # Dynamo has given up on this code for good
    with on_xla():
        assert_close(fast(x), model(x))


class Doubler(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.Tensor.sin else result


@torch.no_grad()
def test_a_function_mode_applies_once(compiled, x):
    model = Model()
    fast, plain = compiled(model), model(x)
    with on_xla():
        with Doubler():
            first = fast(x)
        with Doubler(), torch._dynamo.config.patch(error_on_recompile=True):
            second = fast(x)
        assert_close((first, second, fast(x)), (plain * 2, plain * 2, plain))


def xla_calls(fast, *args):
    with counted() as grown:
        assert_close(fast(*args), torch2xla.unwrap(fast)(*args))
    return grown.xla_calls


@torch.no_grad()
def test_stances_on_recompiling(compiled, x):
    fast = compiled(Model())
    with torch.compiler.set_stance("force_eager"):
        assert xla_calls(fast, x) == 0
    assert xla_calls(fast, x) == 1
    with torch.compiler.set_stance("eager_on_recompile"):
        assert (xla_calls(fast, x), xla_calls(fast, x[0])) == (1, 0)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert xla_calls(fast, x) == 1
        with pytest.raises(RuntimeError, match="Detected recompile"):
            fast(x[0])


@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
@torch.no_grad()
def test_stances_that_delay(compiled, stance, request):
    if torch.__version__ < "2.14" and compiled is torch_compile and "aot" in stance:
        pytest.skip("torch calls any backend at once under this stance")
    # These stances count calls by file and line, and reset() leaves the counts.
    fast = compiled(eval(compile("lambda x: x.sin() * 2", request.node.name, "eval"), {}))
    with torch.compiler.set_stance(stance), counted() as grown:
        fast(torch.randn(2))
    assert grown.xla_calls == 0
    with torch.compiler.set_stance(stance), on_xla():
        assert_close(fast(torch.ones(3)), torch.ones(3).sin() * 2)


@torch.no_grad()
def test_disable_and_reset(compiled, x):
    fast = compiled(lambda x: torch.compiler.disable(torch.cos)(x.sin()) * 2, cache_dir=False)
    for _ in range(2):
        with on_xla() as grown:
            assert_close(fast(x), x.sin().cos() * 2)
        assert grown.xla_compiles == 2
        torch.compiler.reset()


@torch.no_grad()
def test_changing_numbers_do_not_recompile(compiled, x):
    fast = compiled(lambda x, n, scale: (x + n) * scale)
    fast(x, 2, 0.5), fast(x, 3, 0.25)
    with on_xla() as grown, torch.compiler.set_stance("fail_on_recompile"):
        for n in range(4, 9):
            assert_close(fast(x, n, n / 7), (x + n) * (n / 7))
    assert grown.xla_compiles == 0


@torch.no_grad()
def test_compile_in_place_on_a_built_in_layer(x):
    layer = nn.Linear(4, 2)
    expected = layer(x)
    with torch._dynamo.config.patch(wrap_top_frame=True), on_xla():
        layer.compile(backend="xla_jax")
        assert_close(layer(x), expected)


def test_compiled_autograd(compiled, x):
    def step(x):
        x.sin().square().sum().backward()

    with torch._dynamo.config.patch(compiled_autograd=True), on_xla():
        torch._dynamo.utils.counters.clear()
        compiled(step)(x)
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"] == 1
    assert_close(x.grad, (2 * x).sin())


def test_activation_checkpointing(compiled, x):
    model = Model()
    fast = compiled(lambda x: checkpoint(model, x, use_reentrant=False).sum(), fullgraph=True)
    with on_xla():
        actual = torch.autograd.grad(fast(x), (x, model.weight))
    assert_close(actual, torch.autograd.grad(model(x).sum(), (x, model.weight)))


def test_a_backend_error_is_short_and_names_the_users_line(compiled):
    def positives(x):
        return x[x > 0].sum()

    with pytest.raises(torch2xla.Error, match=r"in positives: return x\[x > 0\]") as caught:
        compiled(positives, fullgraph=True, strict=True)(torch.randn(4))
    assert len(traceback.extract_tb(caught.value.__traceback__)) <= 4


def test_a_fullgraph_error_keeps_its_cause(compiled):
    def fails(x):
        return x @ torch.ones(3)

    def breaks(x):
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        compiled(breaks, fullgraph=True)(torch.ones(2))
    errors = []
    for fast in (
        compiled(fails, fullgraph=True),
        torch.compile(fails, backend="eager", fullgraph=True),
    ):
        with pytest.raises(RuntimeError) as caught:
            fast(torch.ones(2))
        errors.append((type(caught.value), type(caught.value.__cause__)))
    assert errors[0] == errors[1]


def in_place(model):
    model.compile(backend="xla_jax")
    return model


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize(
    ("column", "prepare"), [(0, torch_compile), (1, in_place), (2, torch2xla.wrap)]
)
@torch.no_grad()
def test_the_table_in_the_docs(column, prepare, x):
    def where(call):
        with counted() as grown:
            call(x)
        return "XLA" if grown.xla_calls else "eager"

    def times(register):
        fired = []
        with register(lambda module, args, out: fired.append(module)):
            nested(x)
        return fired

    fast = prepare(Model())
    nested = prepare(Nested())
    nested(x)
    late = times(nested.inner.register_forward_hook)
    torch.compiler.reset()
    top = [m for m in times(nn.modules.module.register_module_forward_hook) if hasattr(m, "inner")]
    observed = {
        "`fast(x)`": where(fast),
        "`fast.forward(x)`": where(fast.forward),
        "`fast.generate(x)`": where(fast.generate),
        "A global hook, for the top module": {1: "fires once", 2: "fires twice"}[len(top)],
        "A submodule's first hook, added after a call": "fires once" if late else "is ignored",
        "Checkpoint key": f"`{next(iter(fast.state_dict()))}`",
    }
    page = (Path(__file__).parents[2] / "docs" / "wrap.md").read_text()
    for row, value in observed.items():
        cells = re.search(rf"^\| {re.escape(row)} \|(.*)\|$", page, re.MULTILINE)[1].split("|")
        assert cells[column].strip() == value, row


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Model()

    def forward(self, x):
        return self.inner(x)
