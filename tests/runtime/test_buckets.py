"""Which programs padding compiles, and that no padding shows, from any entry point."""

import copy
import random

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import compile_strict, counted, on_xla
from torch2xla import FallbackWarning
from torch2xla.compiler.passes.padding import cost
from torch2xla.converters import TABLE
from torch2xla.runtime.devices import transfer
from torch2xla.runtime.sizes import ladder, ports


def centred(x):
    return x - x.mean(0)


def compiles(run, sizes, fn=centred):
    """How many programs each call compiled."""
    counts = []
    for size in sizes:
        x = torch.randn(size, 3)
        with on_xla() as grown:
            assert_close(run(x), fn(x), check_stride=True)
        counts.append(grown.xla_compiles)
    return counts


@pytest.mark.parametrize(("is_poisoned", "filler"), [(False, 0.0), (True, torch.nan)])
def test_padding_holds_zeros_unless_it_is_poisoned(is_poisoned, filler, monkeypatch):
    made, pad = [], ports.Frame.pad
    monkeypatch.setattr(ports, "IS_POISONED", is_poisoned)
    monkeypatch.setattr(ports.Frame, "pad", lambda *args: made.append(pad(*args)) or made[-1])
    assert compiles(torch2xla.wrap(centred, dynamic=True), [5, 6]) == [1, 0]
    assert_close(made[-1][6:, :3], torch.full((2, 3), filler), equal_nan=True)


def test_a_short_last_batch_leaves_no_call_to_torch():
    assert compiles(torch2xla.wrap(centred), [32, 32, 22, 32, 32, 5, 33, 64]) == [
        1,
        0,
        1,
        0,
        0,
        0,
        1,
        0,
    ]


def test_a_size_that_had_a_program_keeps_one_where_there_is_no_rule():
    run = torch2xla.wrap(mode := lambda x: x.mode(0)[0])
    assert compiles(run, [32], mode) == [1]
    assert compiles(run, [22, 32, 32], mode) == [1, 1, 0]
    with pytest.warns(FallbackWarning, match="aten.mode"), counted() as grown:
        run(torch.randn(21, 3))
    assert grown.torch_calls == 1


def test_waste_that_has_repaid_a_compile_brings_a_finer_program(monkeypatch):
    monkeypatch.setattr(cost, "COMPILE_WORK_PER_OP", 0)
    monkeypatch.setattr(cost, "COMPILE_WORK", 5 * cost.PADDING_WORK)
    counts = compiles(torch2xla.wrap(centred, dynamic=True), [65] * 12)
    assert [i for i, count in enumerate(counts) if count] == [0, ladder.RECENT_USES - 1]


@pytest.mark.parametrize("wasted_rows_per_compile", [50, 200])
def test_mixed_sizes_get_few_programs(wasted_rows_per_compile, monkeypatch):
    """For BERT-base, a compile is worth about 50 positions of a batch of 32, or 200 of 8."""
    monkeypatch.setattr(cost, "COMPILE_WORK", 60 * wasted_rows_per_compile)
    monkeypatch.setattr(cost, "COMPILE_WORK_PER_OP", 0)
    monkeypatch.setattr(cost, "PADDING_WORK", 0)
    sizes = random.Random(0).choices(range(8, 257), k=200)
    assert 5 <= sum(compiles(torch2xla.wrap(centred), sizes * 2)) <= 10


def test_the_users_buckets():
    run = torch2xla.wrap(centred, dynamic=True, buckets=[100, 10])
    assert compiles(run, [11, 100, 3, 10, 101, 128]) == [1, 0, 1, 0, 1, 0]
    assert compiles(copy.deepcopy(run), [11, 99]) == [0, 0]


def test_a_bucket_that_the_graphs_arithmetic_cannot_take_is_passed_over():
    def in_sevens(x):
        return x.view(-1, 7, 3).softmax(1).flatten(0, 1)

    assert compiles(torch2xla.wrap(in_sevens, dynamic=True), [35, 42, 63], in_sevens) == [1, 0, 0]


def test_a_bucket_may_pass_the_end_of_a_table():
    table = nn.Embedding(20, 3).requires_grad_(False)

    def positioned(x):
        return x + table(torch.arange(len(x))) + table.weight[: len(x)]

    run = torch2xla.wrap(positioned, dynamic=True)
    assert sum(compiles(run, [17, 19, 18], positioned)) == 1
    with pytest.raises(IndexError):
        torch2xla.wrap(lambda x: table(torch.arange(len(x))), dynamic=True)(torch.ones(21))


def test_an_index_into_the_padding_is_out_of_range():
    run, x = compile_strict(lambda x, i: x[i] * 2, dynamic=True), torch.arange(5.0)
    with on_xla():
        assert run(x, torch.tensor([-1, 4, -5])).tolist() == [8, 8, 0]
        for bad in (5, -6):
            with pytest.raises(IndexError):
                run(x, torch.tensor([0, bad, 1]))


def test_written_inputs_and_strided_results():
    def fn(x, total):
        total.add_(x.sum())
        return x.mul_(2).t().sin(), x.t().contiguous()[:, 1:]

    run = compile_strict(fn, dynamic=True)
    for rows in (9, 1500, 1200):
        ours = torch.ones(rows + 1, 3)[1:], torch.zeros(())
        theirs = copy.deepcopy(ours)
        with on_xla():
            assert_close((run(*ours), ours), (fn(*theirs), theirs), check_stride=True)
        assert ours[0]._base[0].eq(1).all() and ours[0]._version


def test_a_users_converter_sees_only_real_values(monkeypatch):
    monkeypatch.setattr(TABLE, "custom", {})
    torch2xla.register_converter(torch.ops.aten.sin.default)(lambda ctx, x: x - x.mean(0))
    assert compiles(compile_strict(torch.sin, dynamic=True), [5, 6]) == [1, 1]


def test_explain_names_the_op_that_keeps_a_size_exact():
    report = torch2xla.explain(lambda x: x.mode(0)[0] + x, (torch.ones(5, 3),), dynamic=True)
    assert [op.op for op in report.exact_sizes] == ["aten.mode.default"]
    assert "Exact sizes: aten.mode.default" in str(report)
    assert report.graphs[0].programs[0].shapes == ["float32[5, 8]"]


PLACES = {
    "here": dict,
    "device": lambda: {"device": jax.devices("cpu")[1]},
    "mesh": lambda: {"mesh": jax.make_mesh((8,), ("data",))},
}
SHAPES = [(16, 12), (16, 10), (13, 11), (11, 15), (16, 12)]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(9, 6), nn.BatchNorm1d(6), nn.Linear(6, 9)

    def forward(self, ids):
        logits = self.head(self.norm(self.embed(ids).mT).mT.tanh())
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


QUICK = [("here", "wrap"), ("mesh", "train_step")]


@pytest.mark.parametrize(
    ("place", "entry"),
    [
        pytest.param(place, entry, marks=[] if (place, entry) in QUICK else pytest.mark.slow)
        for place in PLACES
        for entry in ("wrap", "train_step")
    ],
)
def test_training_on_batches_of_any_shape(place, entry):
    def loop(model, forward):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(ids):
            optimizer.zero_grad()
            (loss := forward(ids)).backward()
            optimizer.step()
            return loss

        return step

    theirs = copy.deepcopy(ours := Tagger())
    if entry == "wrap":
        step = loop(ours, torch2xla.wrap(ours, **PLACES[place]()))
    else:
        optimizer = torch.optim.SGD(ours.parameters(), 0.1)
        step = torch2xla.train_step(ours, optimizer, Tagger.__call__, **PLACES[place]())
    eager = loop(theirs, theirs)
    for index, shape in enumerate(SHAPES):
        ids = torch.randint(9, shape)
        with on_xla() as grown:
            assert_close(step(ids), eager(ids))
        assert index < 3 or not grown.xla_compiles
    assert_close(ours.state_dict(), theirs.state_dict())


def test_padded_activations_stay_on_their_device(monkeypatch):
    model, received, receive = nn.Linear(4, 4), [], transfer.receive
    run = torch2xla.wrap(lambda x: model(x).tanh().exp().sum(), dynamic=True, **PLACES["device"]())
    monkeypatch.setattr(
        transfer, "receive", lambda a, into: received.append(a.size) or receive(a, into)
    )
    for shape in [(3, 11, 4), (5, 9, 4)]:
        x = torch.randn(shape)
        with on_xla():
            actual = torch.autograd.grad(run(x), model.bias)
        assert_close(actual, torch.autograd.grad(model(x).tanh().exp().sum(), model.bias))
    assert max(received) == model.weight.numel()


def test_the_rungs():
    def rungs(round_up):
        return sorted({round_up(size) for size in range(1, 33)})

    assert rungs(ladder.rung) == [1, 2, 4, 8, 16, 32]
    assert rungs(ladder.fixed_rung) == [1, 2, 4, 8, 12, 16, 24, 32]
    assert rungs(lambda size: ladder.rung(size, 2, 8)) == [8, 10, 12, 14, 16, 20, 24, 28, 32]


@pytest.mark.parametrize(("period", "uses"), [(1, 4), (5, 4), (6, 32), (100, 32)])
def test_a_program_is_due_once_it_is_wanted_often(period, uses):
    demand, answers = ladder.Demand(), []
    for call in range(period * uses):
        demand.begin_call()
        if call % period == 0:
            answers.append(demand.is_due("shape") or demand.is_due("shape"))
    assert answers == [False] * (uses - 1) + [True]
