"""The 2-norm of all gradients, as nodes of a step's graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from torch2xla.graph.spec import spec_of

# Traces a function under a name, and adds a call of it on these nodes.
Call = Callable[[Any, Callable[..., Sequence[Tensor]], Sequence[fx.Node]], list[fx.Node]]

# A group's gradients are all held until the last one is made, and are operands of one kernel.
GROUP_BYTES, GROUP_COUNT = 2**28, 32


def norm_of_norms(call: Call, grads: Sequence[fx.Node]) -> fx.Node:
    """As `clip_grad_norm_` takes it."""
    norms = [call("norm", _norm, [grad])[0] for grad in grads]
    return call("total norm", lambda *norms: _norm(torch.stack(norms)), norms)[0]


def norm_in_groups(call: Call, grads: Sequence[fx.Node]) -> fx.Node:
    """On a GPU each norm would cost two kernels. Here gradients of one shape share them."""
    if any(spec_of(grad).dtype.is_complex for grad in grads):
        return norm_of_norms(call, grads)
    alike = defaultdict(list)
    for grad in grads:
        alike[spec_of(grad).shape, spec_of(grad).dtype].append(grad)
    sums = []
    for (shape, dtype), members in alike.items():
        size = max(torch.Size(shape).numel(), 1) * dtype.itemsize
        count = min(max(GROUP_BYTES // size, 1), GROUP_COUNT)
        for start in range(0, len(members), count):
            sums += call("squares", _sum_of_squares, members[start : start + count])
    dtype = reduce(torch.promote_types, (dtype for _, dtype in alike))
    return call(("root", dtype), lambda *sums: [torch.stack(sums).sum().sqrt().to(dtype)], sums)[0]


def _norm(grad: Tensor) -> list[Tensor]:
    return [torch.linalg.vector_norm(grad)]


def _sum_of_squares(*grads: Tensor) -> list[Tensor]:
    wide = torch.promote_types(grads[0].dtype, torch.float32)
    return [reduce(torch.add, (grad.to(wide).square() for grad in grads)).sum()]
