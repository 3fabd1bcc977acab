"""cuDNN's batch normalisation, which is the ordinary one with a workspace."""

from __future__ import annotations

from typing import Any

from jax import Array

from torch2xla.converters.context import Context
from torch2xla.converters.nn.normalization import batch_norm_backward, batch_norm_values
from torch2xla.converters.registry import aten, converter
from torch2xla.converters.results import as_results


def _updates_in_place(ctx: Context, *args: Any) -> str | None:
    running_mean, training = args[3], args[5]
    writes = training and running_mean is not None
    return "it writes its running statistics in place" if writes else None


@converter(aten.cudnn_batch_norm.default, rejects=_updates_in_place)
def cudnn_batch_norm(ctx: Context, *args: Any) -> tuple[Array, ...]:
    out, *statistics = batch_norm_values(ctx, *args)[:3]
    return as_results(ctx, [out, *(s for s in statistics if s is not None)])


@converter(aten.cudnn_batch_norm_backward.default)
def cudnn_batch_norm_backward(ctx: Context, x: Array, grad: Array, *args: Any) -> Any:
    weight, running_mean, running_var, mean, rstd, eps, _workspace = args
    return batch_norm_backward(
        ctx, grad, x, weight, running_mean, running_var, mean, rstd, True, eps
    )
