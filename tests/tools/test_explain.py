import copy
import json

import jax
import pytest
import torch
from jax.sharding import Mesh
from torch import nn

import torch2xla
from tests.helpers import compile_strict, on_xla
from torch2xla.errors import FallbackWarning


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x)
        if x.abs().sum() > 0:
            x = self.second(x)
        return x[x > 0].sum() * 2


def test_a_whole_model_reports_its_shapes_and_costs():
    model = nn.Sequential(nn.Linear(64, 32, bias=False)).eval()
    with on_xla():
        report = torch2xla.explain(model, (torch.randn(16, 64),), stablehlo=True)
    data = json.loads(json.dumps(report.to_dict()))
    assert data["graph_breaks"] == data["fallbacks"] == []
    ((program,),) = [graph["programs"] for graph in data["graphs"]]
    assert program["shapes"] == ["float32[16, 64]"] and program["output_bytes"] >= 16 * 32 * 4
    assert data["flops"] == pytest.approx(2 * 16 * 64 * 32, rel=0.1)
    assert 0 < data["compile_seconds"] < data["total_seconds"]
    assert "stablehlo.custom_call @torch2xla_matrix_product" in program["stablehlo"]
    assert any(path.endswith("linear.py") for path in data["traced_files"])
    assert str(report).startswith("1 graph, 1 XLA program, 0 graph breaks, 0 fallbacks.")


def test_breaks_and_fallbacks_name_the_users_line_every_time():
    model, x = Broken().eval(), torch.randn(2, 8)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), torch.no_grad():
        for _ in range(2):
            report = torch2xla.explain(model, (x,))
            (graph_break,), (fallback,) = report.graph_breaks, report.fallbacks
            assert "branching" in graph_break.reason and "if x.abs()" in graph_break.where
            assert fallback.op == "aten.index.Tensor" and "x[x > 0]" in fallback.where
            assert len(report.graphs) == 2 and __file__ in report.traced_files
            assert graph_break.where in str(report) and fallback.where in str(report)
        with pytest.warns(FallbackWarning):
            torch.compile(model, backend="xla_jax")(x)


def test_a_break_in_a_loop_is_reported():
    def looped(x):
        for _ in range(2):
            x = x + 1
            print(end="")
        return x

    for _ in range(2):
        report = torch2xla.explain(looped, (torch.ones(2),))
        assert [b.where.split(": ")[-1] for b in report.graph_breaks] == ['print(end="")']


def test_nothing_changes_and_training_shows_the_backward_pass():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    x, calls = torch.randn(3, 4), torch.zeros(())
    before = copy.deepcopy((model.state_dict(), x, calls, torch.get_rng_state()))

    def step(x):
        calls.add_(1)
        model(x).sum().backward()

    for target in (model, torch2xla.wrap(model), step):
        report = torch2xla.explain(target, (x,))
        assert [p.direction for p in report.graphs[0].programs] == ["forward", "backward"]
        after = (model.state_dict(), x, calls, torch.get_rng_state())
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in model.parameters())


def test_another_device_and_a_mesh():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(4, 4)
    for options in ({"device": jax.devices()[1]}, {"mesh": Mesh(jax.devices()[:2], ("data",))}):
        report = torch2xla.explain(model, (x,), **options)
        assert report.flops > 0 and model.state_dict()["1.num_batches_tracked"] == 0


def test_the_users_compiled_graphs_survive():
    model, x = Broken().eval(), torch.randn(2, 8)
    compiled = compile_strict(model.first)
    compiled(x)
    torch2xla.explain(model.first, (torch.randn(3, 8),))
    with on_xla() as grown:
        compiled(x)
    assert grown.xla_compiles == 0


def test_bad_input():
    with pytest.raises(torch2xla.Error, match="Unknown option 'strcit'"):
        torch2xla.explain(nn.ReLU(), (torch.ones(1),), strcit=True)
    with pytest.raises(torch2xla.Error, match="module or a function"):
        torch2xla.explain("bert", ())
