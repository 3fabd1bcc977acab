"""What starts from records, and what holds afterwards. `again` stands for a new process."""

import copy
import gc
import os
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.capture.records.processes import in_new_process
from tests.helpers import on_xla
from tests.training.loops import tiny_llama
from torch2xla._compat._torch import IS_BEFORE_2_14
from torch2xla.capture.dynamo import compiler
from torch2xla.capture.records.descriptions import digest
from torch2xla.capture.records.probe import Probe
from torch2xla.compiler.cache import preloading
from torch2xla.converters import TABLE
from torch2xla.runtime.verification.verify import VerificationError

pytestmark = pytest.mark.skipif(IS_BEFORE_2_14, reason="records need torch 2.14")


@contextmanager
def again():
    torch.compiler.reset()
    with on_xla() as grown:
        yield
    assert (grown.traces, grown.xla_compiles) == (0, 0)


def twice(job):
    with on_xla() as grown:
        job()
    assert grown.traces
    with again():
        job()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(8, 8), 2

    def forward(self, x):
        return self.linear(x).tanh() * self.scale


@pytest.mark.parametrize(
    "options", [{}, {"freeze": True}, {"device": 1}], ids=["default", "frozen", "device"]
)
@torch.no_grad()
def test_inference_at_changing_sizes_reads_the_new_weights(options):
    if "device" in options:
        options = {"device": jax.devices("cpu")[1]}

    def job():
        model = Scaled()
        fast = torch2xla.wrap(model, **options)
        for x in map(torch.randn, [(3, 8), (5, 8), (20, 8)]):
            assert_close(fast(x), model(x))

    twice(job)


def test_a_record_teaches_dynamo_and_warm_up_its_sizes():
    model = Scaled()
    torch2xla.wrap(model)(torch.randn(3, 8))
    with again():
        (fast := torch2xla.wrap(model))(torch.randn(3, 8))
    with on_xla() as grown:
        fast(torch.randn(30, 8))
    assert grown.traces == 1
    torch2xla.warm_up(fast)
    with on_xla() as grown:
        for rows in (4, 12, 29):
            assert_close(fast(x := torch.randn(rows, 8)), model(x))
    assert (grown.traces, grown.xla_compiles) == (0, 0)


def test_a_symbolic_record_holds_only_for_the_sizes_that_its_trace_assumed():
    def function(x, y, count):
        return (x.sin() if len(x) > 5 else x.cos()) * y.sum() * (count if count % 2 else -count)

    def call(fast, rows, columns, count):
        args = torch.randn(rows), torch.randn(columns), count
        assert_close(fast(*args), function(*args))

    call(torch2xla.wrap(function, dynamic=True), 8, 8, 3)
    with again():
        call(torch2xla.wrap(function, dynamic=True), 7, 7, 5)
    for sizes in ((4, 4, 3), (8, 9, 3), (8, 8, 4), (1, 1, 3)):
        torch.compiler.reset()
        with on_xla() as grown:
            call(torch2xla.wrap(function, dynamic=True), *sizes)
        assert grown.traces == 1


def test_a_later_change_is_still_guarded():
    model, x = Scaled(), torch.randn(3, 8)
    torch2xla.wrap(model)(x)
    with again():
        (fast := torch2xla.wrap(model))(x)
    for change in (
        lambda: setattr(model, "scale", 3),
        lambda: model.linear.register_forward_hook(lambda *args: -args[-1]),
        lambda: setattr(model.linear, "bias", None),
    ):
        change()
        with on_xla():
            assert_close(fast(x), model(x))


def test_a_second_derivative_runs_the_stored_graph():
    model, x = (
        nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Tanh()),
        torch.randn(2, 1, 6, 6),
    )

    def curvature(run):
        [grad] = torch.autograd.grad(run(x).sum(), model[0].weight, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), model[0].weight)

    torch2xla.wrap(model)(x)
    torch.compiler.reset()
    before = torch2xla.stats()
    with pytest.warns(torch2xla.FallbackWarning, match="differentiated again"):
        assert_close(curvature(torch2xla.wrap(model)), curvature(model), rtol=1e-4, atol=1e-4)
    after = torch2xla.stats()
    assert after.traces == before.traces and after.xla_calls > before.xla_calls


def test_side_effects_and_branches_after_a_graph_break():
    seen = []

    def function(x):
        y = x.sin()
        seen.append(y)
        if y.sum() > 0:
            return y + 1
        if y.sum() < -1:
            return y - 1
        return y

    x = torch.ones(4)
    twice(lambda: (seen.clear(), torch2xla.wrap(function)(x)))
    assert_close(seen, [x.sin()])
    # The other branch has no record, and has a graph break of its own.
    torch.compiler.reset()
    seen.clear()
    with on_xla() as grown:
        assert_close(torch2xla.wrap(function)(-x), -x.sin() - 1)
    assert grown.traces == 2


def test_a_dropped_wrapper_leaves_no_graph_behind():
    model, x = Scaled(), torch.randn(3, 8)
    torch2xla.wrap(model)(x)
    names = {name for name in vars(compiler) if "_record_" in name}
    with again():
        (fast := torch2xla.wrap(model))(x)
    assert {name for name in vars(compiler) if "_record_" in name} > names
    del fast
    gc.collect()
    assert {name for name in vars(compiler) if "_record_" in name} <= names


def test_generate_and_train_step():
    start, ids = tiny_llama(), torch.randint(1, 30, (2, 6))

    def loss(model, ids):
        return model(ids, labels=ids).loss

    def job():
        model, eager = copy.deepcopy(start), copy.deepcopy(start)
        torch2xla.train_step(model, torch.optim.SGD(model.parameters(), 0.1), loss)(ids)
        loss(eager, ids).backward()
        torch.optim.SGD(eager.parameters(), 0.1).step()
        assert_close(model.state_dict(), eager.state_dict())
        settings = {"max_new_tokens": 4, "do_sample": False}
        fast = torch2xla.wrap(model.eval())
        assert_close(fast.generate(ids, **settings), eager.eval().generate(ids, **settings))

    twice(job)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_quantized_weights():
    quantization = pytest.importorskip("torchao.quantization")

    def job():
        model, x = nn.Sequential(nn.Linear(64, 32)), torch.randn(3, 64)
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
        assert_close(torch2xla.wrap(model)(x), model(x))

    twice(job)


@torch.library.custom_op("records::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def test_a_users_converter_starts_warm_and_an_edit_of_it_counts(monkeypatch):
    monkeypatch.setattr(TABLE, "custom", {})
    x, factor = torch.randn(4), [2]
    torch2xla.register_converter(doubled)(lambda ctx, x: jnp.multiply(x, factor[0]))

    def function(x):
        return doubled(x).sin()

    twice(lambda: assert_close(torch2xla.wrap(function)(x), function(x)))
    factor[0] = 3
    torch.compiler.reset()
    with on_xla() as grown:
        assert_close(torch2xla.wrap(function)(x), (x * 3).sin())
    assert (grown.traces, grown.xla_compiles) == (0, 1)


def test_explain_says_why_a_call_would_be_traced():
    model, x = Scaled(), torch.randn(3, 8)

    def said(target=model, **options):
        return "\n".join(torch2xla.explain(target, (x,), **options).warm_start)

    assert "no record yet" in said()
    torch2xla.wrap(model)(x)
    assert "Scaled: It has a record" in said()
    model.scale = 3
    assert "because model.scale has changed" in said()
    assert "because the disk cache is off" in said(cache_dir=False)
    assert "returns a view" in said(lambda x: (x[1:], x + 1))


def test_verify_catches_a_record_that_is_wrong(monkeypatch):
    model, x = Scaled(), torch.randn(3, 8)
    torch2xla.wrap(model)(x)
    with on_xla():
        assert_close(torch2xla.wrap(model, verify=True)(x), model(x))
    model.scale, change = 3, Probe.change

    def blind(probe, scope, values):
        probe.facts = list(map(digest, probe._facts(scope, [])))
        return change(probe, scope, values)

    monkeypatch.setattr(Probe, "change", blind)
    with pytest.raises(VerificationError, match="record of this call"):
        torch2xla.wrap(model, verify=True)(x)
    assert_close(torch2xla.wrap(model)(x), model(x))


def test_a_record_does_not_hold_the_values_that_it_checks(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCESS_TOKEN", "only-for-this-user")

    def function(x):
        return x * len(os.environ["ACCESS_TOKEN"])

    twice(lambda: torch2xla.wrap(function, cache_dir=tmp_path / "own")(torch.ones(3)))
    entries = (tmp_path / "own" / "xla-programs").iterdir()
    assert not any(b"only-for-this-user" in path.read_bytes() for path in entries)


def test_a_damaged_or_missing_entry_is_a_miss(tmp_path):
    model, x = Scaled(), torch.randn(3, 8)
    torch2xla.wrap(model, cache_dir=tmp_path / "own")(x)
    for path in list((tmp_path / "own" / "xla-programs").iterdir()):
        if path.exists() and path.stat().st_size < 200_000:  # not the kernels' library
            path.write_bytes(path.read_bytes()[:-1])
            torch.compiler.reset()
            with on_xla():
                assert_close(torch2xla.wrap(model, cache_dir=tmp_path / "own")(x), model(x))


@torch.no_grad()
def test_the_last_runs_programs_are_loaded_in_the_background(monkeypatch):
    model, x, taken = Scaled(), torch.randn(3, 8), []
    torch2xla.wrap(model)(x)
    take = preloading.Journal.take

    def after_waiting(journal, key):
        taken.append(journal._loading[key.digest].result())
        return take(journal, key)

    monkeypatch.setattr(preloading.Journal, "take", after_waiting)
    with again():
        assert_close(torch2xla.wrap(model)(x), model(x))
    assert len(taken) == 1


@pytest.mark.slow
def test_a_new_process_imports_no_tracing_code_for_the_trainer(tmp_path):
    code = f"""if 1:
        import json, sys, torch, transformers, torch2xla
        from tests.training.loops import tiny_llama
        torch.manual_seed(0)
        data = [dict(input_ids=ids, labels=ids) for ids in torch.randint(1, 30, (8, 6))]
        args = transformers.TrainingArguments(
            {str(tmp_path)!r}, use_cpu=True, max_steps=3, save_strategy="no", report_to="none"
        )
        loss = torch2xla.Trainer(tiny_llama(), args, train_dataset=data).train().training_loss
        stats, is_imported = torch2xla.stats(), "torch2xla.capture.stamping" in sys.modules
        print(json.dumps([loss, stats.xla_calls, stats.traces, stats.xla_compiles, is_imported]))
    """
    first, second = (in_new_process(code, tmp_path / "cache") for _ in range(2))
    assert first[1] and first[2] and second == [*first[:2], 0, 0, False]
