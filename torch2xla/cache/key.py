"""The disk cache's key for a Dynamo graph's trace, so that a new process need not repeat it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch2xla.cache.folder import cache_key, tracing_switches
from torch2xla.graph.ops import all_nodes, origins
from torch2xla.graph.serialize import is_fixed_op
from torch2xla.graph.spec import describe

# Code in other packages can change with no change to the key.
_FIXED_PACKAGES = ("torch", "torch2xla", "_operator", "builtins", "math")
_LITERALS = (
    *(fx.Node, int, float, complex, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def key_for(purpose: str, module: fx.GraphModule, fakes: Sequence[Any]) -> str | None:
    """None if the trace depends on more than a key can cover."""
    parts = list(module.modules())
    if not all(isinstance(part, fx.GraphModule) for part in parts):
        return None
    nodes = all_nodes(module)
    # Tracing symbolic sizes adds guards, which a hit would leave out.
    if not all(isinstance(fake, Tensor) for fake in fakes) or not all(map(_is_settled, nodes)):
        return None
    return cache_key(
        purpose,
        [part.code for part in parts],
        origins(module),
        [(describe(fake), fake.requires_grad, fake.is_conj(), fake.is_neg()) for fake in fakes],
        tracing_switches(),
    )


def _is_settled(node: fx.Node) -> bool:
    leaves: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), leaves.append)
    value = node.meta.get("example_value")
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return False
    if node.op == "get_attr":
        return not isinstance(value, Tensor)
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    return (
        package in _FIXED_PACKAGES
        and is_fixed_op(node.target)
        and all(isinstance(leaf, _LITERALS) for leaf in leaves)
    )
