"""Checks many small functions in one graph, since compiling is most of a test's time."""

import torch

from tests.helpers import assert_matches_eager


def assert_all_match(functions, *args, **options):
    """`functions` maps a name, which a failure shows, to a function of `args`."""
    torch.compiler.reset()
    assert_matches_eager(lambda *a: {n: f(*a) for n, f in functions.items()}, *args, **options)


EXACT = {"rtol": 0, "atol": 0}
