"""background=True: no call waits for XLA, and the answers are eager's throughout."""

import copy
import signal
import subprocess
import sys
import threading
import time

import jax
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import counted, on_xla
from tests.module.tiny_models import prompts, tiny
from torch2xla import FallbackWarning
from torch2xla.compiler import background
from torch2xla.compiler.passes.padding import cost
from torch2xla.converters import TABLE
from torch2xla.runtime.sizes import ladder


@pytest.fixture
def gate():
    """Holds up the compiler's thread until it is set."""
    event = threading.Event()
    background.submit(event.wait)
    yield event
    event.set()
    background.submit(int).result()


def centred(x):
    return x - x.mean(0)


def test_calls_run_in_torch_until_the_program_is_ready(gate):
    fast = torch.compile(centred, backend="xla_jax", options={"background": True})
    x = torch.randn(5, 3)
    with counted() as grown:
        assert_close([fast(x), fast(x)], [centred(x)] * 2)
    assert (grown.torch_calls, grown.xla_calls, grown.xla_compiles) == (2, 0, 0)
    gate.set()
    background.submit(int).result()
    with on_xla():
        assert_close(fast(x), centred(x))


def test_a_cached_program_runs_from_the_first_call():
    x = torch.randn(5, 3)
    torch2xla.wrap(centred)(x)
    with on_xla() as grown:
        assert_close(torch2xla.wrap(centred, background=True)(x), centred(x))
    assert grown.cache_hits == 1


def test_a_coarser_program_serves_while_a_finer_one_compiles(monkeypatch, request):
    monkeypatch.setattr(cost, "COMPILE_WORK_PER_OP", 0)
    monkeypatch.setattr(cost, "COMPILE_WORK", 0)
    fast, x = torch2xla.wrap(centred, dynamic=True, background=True), torch.randn(65, 3)
    fast(x)
    background.submit(int).result()
    gate = request.getfixturevalue("gate")
    with on_xla() as grown:
        for _ in range(ladder.RECENT_CALLS):
            assert_close(fast(x), centred(x))
        gate.set()
        background.submit(int).result()
        assert_close(fast(x), centred(x))
    assert grown.xla_compiles == 1


def test_a_forward_in_torch_may_get_its_backward_on_xla(request):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.MaxPool1d(2), nn.GroupNorm(2, 4), nn.Tanh())
    fast = torch2xla.wrap(model, dynamic=True, background=True)
    x, gate = torch.randn(3, 2, 12), request.getfixturevalue("gate")

    def gradients(result):
        return torch.autograd.grad(result.square().sum(), list(model.parameters()))

    gradients(fast(x))
    from_torch = fast(x)
    gate.set()
    torch2xla.warm_up(fast)
    with on_xla():
        assert_close(gradients(from_torch), gradients(model(x)), rtol=1e-4, atol=1e-4)


def test_a_training_step_goes_over_to_xla_in_mid_run(gate):
    theirs = copy.deepcopy(ours := nn.Sequential(nn.Linear(3, 40), nn.BatchNorm1d(40)))
    eager, optimizer = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (theirs, ours))
    step = torch2xla.train_step(ours, optimizer, lambda m, x: m(x).sin().mean(), background=True)
    for index in range(5):
        if index == 3:
            gate.set()
            torch2xla.warm_up(step)
        x = torch.randn(8, 3)
        theirs(x).sin().mean().backward()
        eager.step()
        eager.zero_grad()
        with counted() as grown:
            step(x)
        assert (grown.torch_calls, grown.xla_calls) == ((1, 0) if index < 3 else (0, 1))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_generate(gate):
    model, inputs = tiny("llama"), {**prompts(5, 3), "max_new_tokens": 6}
    fast, expected = torch2xla.wrap(model, background=True), model.generate(**inputs)
    with counted() as grown:
        assert_close(fast.generate(**inputs), expected)
    assert grown.torch_calls and not grown.xla_calls
    gate.set()
    torch2xla.warm_up(fast)
    with on_xla():
        assert_close(fast.generate(**inputs), expected)


def test_a_later_default_dtype_does_not_reach_the_program(gate):
    fast, x = torch2xla.wrap(lambda x: x < 1000.5, background=True), torch.arange(998, 1003)
    fast(x)
    torch.set_default_dtype(torch.bfloat16)
    try:
        gate.set()
        torch2xla.warm_up(fast)
    finally:
        torch.set_default_dtype(torch.float32)
    with on_xla():
        assert fast(x).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("fault", ["converter", "compiler"])
def test_a_failed_compile_warns_once(fault, monkeypatch):
    monkeypatch.setattr(TABLE, "custom", {})
    if fault == "converter":
        torch2xla.register_converter(torch.ops.aten.sin.default)(lambda ctx, x: 1 / 0)
    options = {"xla_no_such_option": 1} if fault == "compiler" else {}
    fast = torch2xla.wrap(lambda x: x.sin() + 1, background=True, xla_options=options, dynamic=True)
    with pytest.warns(FallbackWarning, match="could not be compiled") as caught:
        for size in (3, 3, 3, 40, 40):
            assert_close(fast(x := torch.randn(size)), x.sin() + 1)
            torch2xla.warm_up(fast)
    assert sum(w.category is FallbackWarning for w in caught) == 1


@pytest.mark.parametrize("name", ["strict", "device", "mesh"])
def test_options_under_which_nothing_may_run_in_torch(name):
    value = {"strict": True, "device": "cpu", "mesh": jax.make_mesh((2,), ("data",))}[name]
    with pytest.raises(torch2xla.Error, match=f"(?s)background.*without {name}="):
        torch2xla.wrap(centred, background=True, **{name: value})


# The compiles follow each other, so the exit meets one in progress, and one that ends meanwhile.
LEAVING = """
import sys, time, jax, torch, torch2xla

@torch2xla.register_converter(torch.ops.aten.sin.default)
def _(ctx, x):
    with jax.ensure_compile_time_eval():
        for size in range(1, 10**6):
            jax.jit(jax.numpy.sin).lower(jax.ShapeDtypeStruct((size,), "float32")).compile()

torch2xla.wrap(lambda x: x.sin(), background=True)(torch.ones(3))
unclosed = open(sys.argv[1], "w")
unclosed.write("kept")
time.sleep(0.5)
print(flush=True)
sys.stdin.readline()
sys.exit(3)
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_process_ends_in_mid_compile(is_interrupted, tmp_path):
    pipe, command = subprocess.PIPE, [sys.executable, "-c", LEAVING, tmp_path / "file"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        process.stdout.readline()
        time.sleep(0.1)
        process.send_signal(signal.SIGINT) if is_interrupted else process.stdin.close()
        try:
            assert process.wait(60) == (-signal.SIGINT if is_interrupted else 3)
        finally:
            process.kill()
        assert b"Exception ignored" not in process.stderr.read()
    assert (tmp_path / "file").read_text() == "kept"
