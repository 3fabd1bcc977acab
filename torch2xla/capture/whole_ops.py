"""Stops torch from taking apart, as it traces, the ops that XLA does better whole."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx

from torch2xla._compat._torch import IS_BEFORE_2_14, graph_modules, no_python_dispatcher, pytree
from torch2xla.capture import attention, recurrent
from torch2xla.options import Options


def _is_symbolic(arguments: Any) -> bool:
    """Only torch's Python rules take symbolic sizes."""
    leaves = pytree.tree_leaves(arguments)
    numbers = [n for x in leaves for n in (x.shape if isinstance(x, torch.Tensor) else [x])]
    return any(isinstance(n, (torch.SymInt, torch.SymFloat)) for n in numbers)


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """torch's Python rules make gathers and scatters of it, and round uint8 unlike its kernels."""
    rounds = input.dtype == torch.uint8 and mode in ("bilinear", "bicubic")
    needs_python = _is_symbolic((input, size, scale_factor)) and not rounds
    with nullcontext() if needs_python else no_python_dispatcher():
        return torch.nn.functional.interpolate(input, size, scale_factor, mode, *args, **kwargs)


def upsample_bilinear(
    input: torch.Tensor, size: Any = None, scale_factor: Any = None
) -> torch.Tensor:
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)


def multilabel_margin_loss(*args: Any, **kwargs: Any) -> torch.Tensor:
    """In torch 2.11, the Python rule counts a row's padding as labels."""
    needs_python = _is_symbolic((args, kwargs)) and not IS_BEFORE_2_14
    with nullcontext() if needs_python else no_python_dispatcher():
        return torch.nn.functional.multilabel_margin_loss(*args, **kwargs)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **recurrent.REPLACEMENTS,
    torch.nn.functional.interpolate: interpolate,
    torch.nn.functional.upsample: interpolate,
    torch.nn.functional.upsample_bilinear: upsample_bilinear,
    torch.nn.functional.multilabel_margin_loss: multilabel_margin_loss,
}


def keep_ops_whole(module: fx.GraphModule, options: Options) -> None:
    """Edits a graph from Dynamo, before it is traced to aten ops."""
    replacements = {**REPLACEMENTS, **attention.replacements(options)}
    for part in graph_modules(module):
        calls = [n for n in part.graph.nodes if n.op == "call_function"]
        replaced = [n for n in calls if any(n.target is fn for fn in replacements)]
        for node in replaced:
            node.target = replacements[node.target]
        if replaced:
            part.recompile()
