"""Memory stays flat in long runs, and comes back when a model is dropped."""

import gc
import multiprocessing
import weakref
from concurrent.futures import ProcessPoolExecutor

import jax
import psutil
import pytest
import torch

import torch2xla
from tests.helpers import compile_strict, on_xla
from tests.training.loops import adamw, batches, classify, mlp
from torch2xla._support import bounded

MB = 2**20
# The table of 64 programs is full after warm-up, so this bounds what evicted ones leave behind.
SHAPES_BOUND = 150 * MB


def short_and_long(short, long):
    return pytest.mark.parametrize("count", [short, pytest.param(long, marks=pytest.mark.slow)])


def growth(action, warm_up, count):
    def resident():
        gc.collect()
        return psutil.Process().memory_info().rss

    for i in range(warm_up):
        action(i)
    before = resident()
    for i in range(warm_up, warm_up + count):
        action(i)
    grown = resident() - before
    print(f"{count} runs grew memory by {grown / MB:.1f} MB", flush=True)
    return grown


def alone(run, *args):
    """Earlier tests leave free pages behind, whose reuse or release would count as growth."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *args).result()


def calls(count):
    fast = torch2xla.wrap(mlp().requires_grad_(False), strict=True)
    with on_xla() as grown:
        return growth(lambda _: fast(torch.randn(256, 32)), 200, count), grown


@short_and_long(1000, 100_000)
def test_calls(count):
    memory, grown = alone(calls, count)
    assert memory < 20 * MB
    assert (grown.xla_calls, grown.xla_compiles) == (200 + count, 1)


def training_steps(count, device):
    model = torch.nn.Sequential(
        torch.nn.Linear(32, 2048), torch.nn.Dropout(), torch.nn.Linear(2048, 3)
    )
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    step = torch2xla.train_step(model, optimizer, classify, device=jax.devices("cpu")[device])

    def train(_):
        step(*batches(1)[0])
        scheduler.step()
        if scheduler.last_epoch % 10 == 0:
            model.state_dict()

    with on_xla() as grown:
        return growth(train, 20, count), grown


@short_and_long(50, 1000)
@pytest.mark.parametrize("device", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_training_steps(count, device):
    memory, grown = alone(training_steps, count, device)
    assert memory < 20 * MB
    assert grown.xla_compiles == 1


def compiled_shapes():
    fast = torch2xla.wrap(mlp().requires_grad_(False), dynamic=True, new_shapes="compile")
    with on_xla() as grown:
        return growth(lambda i: fast(torch.randn(i + 2, 32)), 100, 1000), grown


@pytest.mark.slow
def test_a_thousand_shapes_all_compiled():
    memory, grown = alone(compiled_shapes)
    assert memory < SHAPES_BOUND
    assert grown.xla_compiles == 1100


def passing_shapes(count):
    fast = torch2xla.wrap(mlp().requires_grad_(False), dynamic=True)
    with on_xla() as grown:
        return growth(lambda i: fast(torch.randn(i + 2, 32)), 20, count), grown


@pytest.mark.slow
def test_shapes_that_never_recur():
    memory, grown = alone(passing_shapes, count := 1000)
    assert memory < 20 * MB
    assert grown.xla_compiles <= count.bit_length() and grown.torch_calls == 0


def executables():
    gc.collect()
    gc.collect()  # finalizers of the first pass let go of more
    return len(jax.devices("cpu")[0].client.live_executables())


def test_the_table_of_programs_is_bounded(monkeypatch):
    monkeypatch.setattr(bounded, "MAX_ENTRIES", 2)
    fast, before = compile_strict(torch.sin, dynamic=True), executables()
    with on_xla():
        for size in range(2, 8):
            fast(torch.randn(size))
    assert executables() - before <= 2


@pytest.mark.parametrize("compile_", [compile_strict, torch2xla.wrap])
def test_a_reset_frees_programs(compile_):
    before, fast = executables(), compile_(torch.nn.Tanh())
    with on_xla():
        fast(torch.randn(3))
    torch.compiler.reset()
    assert executables() <= before


def infer(model, **options):
    with torch.no_grad():
        torch2xla.wrap(model, **options)(torch.randn(8, 32))


def differentiate(model, **options):
    classify(torch2xla.wrap(model, **options), *batches(1)[0]).backward()


def train(model, **options):
    step = torch2xla.train_step(model, adamw(model), classify, **options)
    for batch in batches(3):
        step(*batch)


@pytest.mark.parametrize(
    ("use", "device"),
    [
        pytest.param(use, device, marks=[] if device == (use is train) else pytest.mark.slow)
        for use in (infer, differentiate, train)
        for device in (0, 1)
    ],
)
def test_a_dropped_model_frees_its_weights_and_programs(use, device):
    programs, arrays = executables(), len(jax.live_arrays())
    model = mlp()
    with on_xla():
        use(model, device=jax.devices("cpu")[device], strict=True)
    storages = [weakref.ref(param.untyped_storage()) for param in model.parameters()]
    del model
    assert executables() <= programs
    assert len(jax.live_arrays()) <= arrays
    assert [storage() for storage in storages] == [None] * 4
