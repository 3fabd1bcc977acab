"""One row by a weight, as in decoding. GPT-2 stores its weights inputs first."""

from functools import partial

import pytest
import torch

from tests import helpers
from torch2xla import explain

# These forms serve exports, and a machine with no C++ compiler.
assert_matches_eager = partial(helpers.assert_matches_eager, kernels=False)


@pytest.mark.parametrize("inputs, outputs", [(256, 1024), (64, 4099), (2**17, 2), (250, 1100)])
def test_matches_eager_with_gradients(inputs, outputs):
    row, bias = torch.randn(1, inputs), torch.randn(outputs)
    weight = torch.randn(inputs, outputs) / inputs**0.5
    operands = [tensor.requires_grad_() for tensor in (bias, row, weight)]
    assert_matches_eager(lambda *args: torch.addmm(*args), *operands, grad=True)


@pytest.mark.parametrize("outputs", [258, 257])
def test_a_weight_stored_outputs_first_matches_eager(outputs):
    operands = torch.randn(1, 256), torch.randn(outputs, 256) / 16
    assert_matches_eager(lambda row, weight: row @ weight.T, *operands)


def test_a_nan_or_an_infinity_stays_in_its_column():
    weight = torch.randn(256, 1024) / 16
    weight[3, 5], weight[200, 7] = torch.nan, torch.inf
    assert_matches_eager(lambda row, weight: row @ weight, torch.randn(1, 256), weight)


@torch.no_grad()
def test_the_weight_is_not_copied():
    weight = torch.randn(256, 1024)
    with helpers.on_xla():
        report = explain(lambda row: row @ weight, torch.randn(1, 256), kernels=False).to_dict()
    assert report["graphs"][0]["programs"][0]["temporary_bytes"] < weight.nbytes / 8


@pytest.mark.parametrize("inputs, outputs", [(6, 12), (48, 6), (7, 9)])
def test_a_weights_gradient_of_any_proportions(inputs, outputs):
    shapes = (5, inputs), (inputs, outputs), (outputs, inputs)
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert_matches_eager(lambda x, a, b: (x @ a) * (x @ b.T), *operands, grad=True)
