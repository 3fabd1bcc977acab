"""Private torch names that tracing outside Dynamo needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import nonstrict_trace
from torch._dynamo.exc import UserError
from torch._export.utils import _compiling_state_context
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._guards import TracingContext, tracing
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

__all__ = ["UserError", "nonstrict_trace"]

DATA_DEPENDENT_ERRORS = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, this lists a shared child under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def backward_names_left_to_jax() -> tuple[str, ...]:
    """Autograd's names for the custom ops whose gradient is their converter's.

    Those are ours, and any that has no formula in torch.
    """
    ops = (op for op in OPDEFS.values() if op._namespace == "torch2xla" or op._backward_fn is None)
    return tuple(f"GeneratedBackwardFor_{op._namespace}_{op._name}_default" for op in ops)


def is_foreign(value: Any) -> bool:
    """Whether this is a real tensor, which a trace takes for a constant."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not torch._is_functional_tensor(
        value
    )


def node_of(tensor: torch.Tensor) -> torch.fx.Node | None:
    """In the midst of a trace. None for a tensor from outside it."""
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    inner: Any = from_fun(tensor)
    slot: Any = get_proxy_slot(inner, tracer, None)
    return slot and slot.proxy.node


def constant_of(node: torch.fx.Node) -> Any:
    """In the midst of a trace."""
    return getattr(get_proxy_mode().tracer.root, str(node.target))  # type: ignore[union-attr]


def has_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks)


def copy_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)


@contextmanager
def as_compiler(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Traces as torch's compilers do: batch norm shows its writes, and libraries skip checks."""
    with (
        torch._C._EnableTorchFunction(),
        enable_python_dispatcher(),
        _compiling_state_context(),
        tracing(TracingContext(fake_mode)),
    ):
        yield


def dimension_name(fake: Any, symbol: Any) -> str | None:
    shape_env = fake.fake_mode.shape_env
    sources = shape_env.var_to_sources.get(symbol, ())
    return next((shape_env.source_name_to_debug_name.get(source.name) for source in sources), None)
