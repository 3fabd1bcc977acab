"""The private torch and JAX names that devices and meshes need."""

from __future__ import annotations

from typing import Any

import torch
from jax._src.xla_bridge import backends_are_initialized as jax_has_started
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils import _python_dispatch

__all__ = ["jax_has_started"]

assert_on_device = torch._assert_async

dispatch_mode_count = torch._C._len_torch_dispatch_stack
no_dispatch_modes = _python_dispatch._disable_current_modes


def saved_tensor_hooks_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def evaluate_source(source: str) -> Any:
    """Inside a Dynamo backend: the object that a guard expression such as `L['self']` names."""
    frame = InstructionTranslator.current_tx()
    return eval(source, {"L": frame.f_locals, "G": frame.f_globals})


def ends_in_graph_break(module: fx.GraphModule) -> bool:
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)


def has_forward_pre_hook(module: torch.nn.Module, kind: type) -> bool:
    return any(isinstance(hook, kind) for hook in module._forward_pre_hooks.values())


def has_step_pre_hook(optimizer: torch.optim.Optimizer, kind: type) -> bool:
    return any(isinstance(hook, kind) for hook in optimizer._optimizer_step_pre_hooks.values())
