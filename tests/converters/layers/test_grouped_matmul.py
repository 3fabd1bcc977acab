import pytest
import torch

from tests.converters.layers.parity import assert_parity, randn

# An empty group, and one that spans several tiles.
ENDS = torch.tensor([8, 8, 40, 48], dtype=torch.int32)


@pytest.mark.parametrize(
    "shapes", [((48, 8), (4, 8, 16)), ((4, 8, 16), (16, 48)), ((8, 48), (48, 16))], ids=str
)
def test_grouped_mm(shapes):
    a, b = (randn(*shape, dtype=torch.bfloat16) for shape in shapes)
    # One unit in bfloat16's last place, for sums taken in another order.
    assert_parity(lambda a, b: torch._grouped_mm(a, b, ENDS), a, b, tolerance=2**-7)


@pytest.mark.parametrize("ends", [[3, 3, 20, 23], [0, 1, 2, 9]])
def test_transformers_experts(ends):
    pytest.importorskip("transformers.integrations.moe")

    def experts(x, weights, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, weights.mT, ends)

    assert_parity(experts, randn(23, 5), randn(4, 6, 5), torch.tensor(ends, dtype=torch.int32))
