import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.training.loops import Twins, sgd
from torch2xla.runtime import building


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
            for _ in range(2)
        )

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def loss(model, x):
    return F.mse_loss(model(x), x)


@pytest.mark.parametrize("rows", [[5], pytest.param([5, 7, 6], marks=pytest.mark.slow)])
def test_each_region_is_computed_once_more(rows, monkeypatch):
    graphs, build = [], building.Builder.build

    def noted(builder, *args):
        graphs.append([str(node.target) for node in builder.graph.nodes])
        return build(builder, *args)

    monkeypatch.setattr(building.Builder, "build", noted)
    Twins(Checkpointed(), sgd, loss).run([(torch.randn(n, 8),) for n in rows])
    # A later size is padded.
    assert len(graphs) == min(len(rows), 2)
    for ops in graphs:
        assert ops.count("aten.gelu.default") == 4 and "torch2xla.after.default" in ops
        # The backward reads no region's last product.
        assert ops.count("aten.addmm.default") == 6
