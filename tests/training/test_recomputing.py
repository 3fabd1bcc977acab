"""Activation checkpointing inside `train_step`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch2xla
from tests.helpers import on_xla
from tests.training.loops import Twins, language_loss, sgd, tiny_llama
from torch2xla.compiler import building
from torch2xla.runtime import segment


class Stack(nn.Module):
    def __init__(self, checkpoints, between=nn.Tanh, depth=6):
        super().__init__()
        self.checkpoints, self.first = checkpoints, nn.Linear(4, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 128), between(), nn.Linear(128, 4)) for _ in range(depth)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x))
        return x


def mean_square(model, x):
    return model(x).square().mean()


def temporary_bytes(step):
    [runner] = segment.runners_with(step._fused.options)
    [(_, program)] = runner.programs.items()
    return program.executable.compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_it_saves_memory():
    sizes = []
    for checkpoints in (False, True):
        twins = Twins(Stack(checkpoints), sgd, mean_square)
        twins.run([(torch.randn(512, 4),) for _ in range(2)])
        sizes.append(temporary_bytes(twins.step))
    assert sizes[1] < 0.5 * sizes[0], sizes


@pytest.mark.slow
def test_it_saves_memory_in_a_llama():
    sizes = []
    for checkpoints in (False, True):
        model = tiny_llama(num_hidden_layers=4, intermediate_size=512, use_cache=False)
        if checkpoints:
            model.activation_checkpointing_enable()
        twins = Twins(model, sgd, language_loss)
        twins.run([(torch.randint(64, (64, 8)),)])
        sizes.append(temporary_bytes(twins.step))
    assert sizes[1] < 0.6 * sizes[0], sizes


@pytest.mark.slow
def test_changing_sizes_are_still_padded():
    twins = Twins(Stack(True, depth=2), sgd, mean_square, {"buckets": [16]})
    assert twins.run([(torch.randn(rows, 4),) for rows in (5, 9, 11, 14)]).xla_compiles == 2


def test_the_second_run_has_the_firsts_dropout_mask():
    def region(x):
        return F.dropout(x.sin(), 0.5).tanh()

    def loss_fn(model, x):
        out = checkpoint(region, model.weight * x, use_reentrant=False)
        return (3 * out).sum(), out

    model, x = nn.LayerNorm(64, bias=False), torch.rand(64) + 0.1
    step = torch2xla.train_step(model, torch.optim.SGD(model.parameters(), 1.0), loss_fn)
    with on_xla():
        _, out = step(x)
    expected = 3 * (1 - out**2) * 2 * (out != 0) * x.cos() * x
    assert 0 < out.count_nonzero() < 64
    torch.testing.assert_close(1 - model.weight.data, expected)


@pytest.mark.parametrize("rows", [[5], pytest.param([5, 7, 6], marks=pytest.mark.slow)])
def test_each_region_is_computed_once_more(rows, monkeypatch):
    graphs, build = [], building.Builder.build

    def noted(builder, *args):
        graphs.append([str(node.target) for node in builder.graph.nodes])
        return build(builder, *args)

    monkeypatch.setattr(building.Builder, "build", noted)
    Twins(Stack(True, nn.GELU, 2), sgd, mean_square).run([(torch.randn(n, 4),) for n in rows])
    # A later size is padded.
    assert len(graphs) == min(len(rows), 2)
    for ops in graphs:
        assert ops.count("aten.gelu.default") == 4 and "torch2xla.after.default" in ops
        # The backward reads no region's last product.
        assert ops.count("aten.addmm.default") == 1 + 4 + 2


def test_a_region_with_an_in_place_op():
    Twins(Stack(True, lambda: nn.ReLU(True), 2), sgd, mean_square).run([(torch.randn(5, 4),)])


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean.data.mul_(0.5).add_(x.detach().mean(0))
        return x * self.mean.clone()


WRITERS = {
    "batch norm": lambda: [nn.BatchNorm1d(4), nn.ReLU(True)],
    "used twice": lambda: [nn.BatchNorm1d(4), nn.Tanh()] * 2,
    "data": lambda: [Average(), nn.Tanh()],
    "spectral norm": lambda: [nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Tanh()],
    "instance norm": lambda: [
        nn.Unflatten(1, (1, 4)),
        nn.InstanceNorm1d(1, track_running_stats=True),
    ],
}


@pytest.mark.parametrize(
    ("name", "reentrant"),
    [
        ("batch norm", False),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in WRITERS),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in list(WRITERS)[1:]),
    ],
)
def test_a_region_that_writes_a_buffer_does_so_as_often_as_in_eager(name, reentrant):
    def loss_fn(model, x):
        return checkpoint(model[1], model[0](x), use_reentrant=reentrant).sin().mean()

    twins = Twins(nn.Sequential(nn.Linear(4, 4), nn.Sequential(*WRITERS[name]())), sgd, loss_fn)
    twins.run([(torch.randn(6, 4),) for _ in range(2)])


@pytest.mark.parametrize(
    "dropout", [nn.Dropout, pytest.param(nn.Dropout1d, marks=pytest.mark.slow)]
)
def test_a_region_that_writes_a_buffer_keeps_its_dropout_mask(dropout):
    def loss_fn(model, x):
        out = checkpoint(model, x, use_reentrant=False)
        return out.sum(), out

    model = nn.Sequential(nn.BatchNorm1d(8), dropout(), nn.Tanh())
    step = torch2xla.train_step(model, torch.optim.SGD(model.parameters(), 1.0), loss_fn)
    with on_xla():
        _, out = step(torch.randn(4, 8, 2))
    assert 0 < out.count_nonzero() < 64
    torch.testing.assert_close(-model[0].bias.data, ((1 - out**2) * 2 * (out != 0)).sum((0, 2)))
