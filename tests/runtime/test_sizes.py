"""Arithmetic on sizes gives eager's numbers once the sizes are symbolic."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import compile_strict, on_xla


def arithmetic(x, other):
    n = x.shape[-1]
    numbers = n / 2, 1 / n, math.sqrt(n), n**-0.5, round(n / 3), math.ceil(n / 4), abs(7 - n), n % 4
    return (
        *(x * number for number in numbers),
        x[..., : int(n / 2)] + 1,
        F.interpolate(x, scale_factor=0.5, mode="bilinear"),
        F.interpolate(x, size=other.shape),
    )


@pytest.mark.parametrize("new_shapes", ["auto", "compile"])
def test_sizes_as_numbers(new_shapes):
    run = compile_strict(arithmetic, new_shapes=new_shapes)
    with on_xla():
        for width in (6, 11, 6):
            args = torch.rand(1, 1, 4, width), torch.ones(3, -(-width // 2))
            torch.testing.assert_close(run(*args), arithmetic(*args))
