"""Pooling, padding, resampling, losses and linear algebra against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import linalg

from tests.converters.layers.cases import CASES
from tests.converters.layers.parity import assert_parity, compiled, randn


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    fn, args, grad = CASES[name]
    assert_parity(fn, *args, grad=grad)


SINGULAR = torch.tensor([[1.0, 2.0], [2.0, 4.0]])
BAD_INPUTS = {
    "target": (F.cross_entropy, randn(2, 3), torch.tensor([0, 3])),
    "probability": (F.binary_cross_entropy, torch.tensor([1.5]), torch.ones(1)),
    "bag": (F.embedding_bag, torch.tensor([[0, 4]]), randn(4, 2)),
    "unpool": (lambda x, i: F.max_unpool1d(x, i, 2), randn(1, 1, 1), torch.tensor([[[2]]])),
    "inverse": (linalg.inv, SINGULAR),
    "cholesky": (linalg.cholesky, -SINGULAR),
    "svd": (linalg.svdvals, SINGULAR * math.nan),
}


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_input_raises_what_eager_raises(name):
    fn, *args = BAD_INPUTS[name]
    with pytest.raises((IndexError, RuntimeError)) as eager:
        fn(*args)
    with pytest.raises(eager.type) as raised:
        compiled(lambda *args: fn(*args))(*args)
    assert raised.type is eager.type


def test_failed_factorisations_report_where():
    def failures(a):
        return linalg.cholesky_ex(a).info, linalg.inv_ex(a).info

    assert_parity(failures, torch.stack([SINGULAR, torch.eye(2), -SINGULAR]), grad=False)


def test_roi_align():
    ops = pytest.importorskip("torchvision.ops")
    boxes = torch.tensor([[0, 1.5, 2, 9, 12], [1, -4, -1, 25, 7.25], [1, 3, 3, 3.5, 3.5]])

    def pool(x):
        return [ops.roi_align(x, boxes, (2, 3), 0.5, 2, aligned) for aligned in (False, True)]

    assert_parity(pool, randn(2, 3, 6, 7))


def test_deformable_convolution():
    ops = pytest.importorskip("torchvision.ops")

    def convolve(x, offset, weight, bias, mask):
        return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    shapes = (2, 4, 5, 6), (2, 24, 3, 4), (6, 2, 3, 2), (6,), (2, 12, 3, 4)
    assert_parity(convolve, *(randn(*shape) for shape in shapes))
