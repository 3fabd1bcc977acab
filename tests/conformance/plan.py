"""The checks made of each entry, and how many samples each takes."""

import torch

_NAMES = "float32 float64 float16 bfloat16 int64 int32 uint8 bool complex64"
DTYPES = {name: getattr(torch, name) for name in _NAMES.split()}

# The gradient and non-contiguous checks are in float32.
OP_CHECKS = ("float32", "noncontiguous", "gradient", *list(DTYPES)[1:])
MODULE_CHECKS = ("float32", "noncontiguous", "gradient", "float64")

OP_SAMPLES = dict.fromkeys(OP_CHECKS, 1) | {"float32": 6, "gradient": 3}
MODULE_SAMPLES = dict.fromkeys(MODULE_CHECKS, 1) | {"float32": 2, "gradient": 2}

# Samples share a graph, since most of a compilation's cost does not depend on its size.
SAMPLES_PER_GRAPH = 24


def is_module(name):
    return name.startswith("module:")
