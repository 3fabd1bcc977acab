"""Fetches for the user: by `sync`, and before the uses of a model that torch announces.

A pickled model names its hooks, so they must keep their place.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch2xla._compat import _torch
from torch2xla._compat._torch import pytree
from torch2xla.errors import OptionError, explain, user_line
from torch2xla.runtime.weights import residence

_READ_NO_VALUES = {
    *(Tensor.numel, Tensor.nelement, Tensor.size, Tensor.dim, Tensor.element_size, Tensor.stride),
    *(Tensor.__hash__, Tensor.__len__, Tensor.requires_grad_, Tensor.is_floating_point),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad")
    ),
}


def sync(model_or_optimizer: nn.Module | torch.optim.Optimizer) -> None:
    """Makes a model's or an optimizer's tensors current, and safe to read or edit in any way.

    The next call sends them to the device again. On a mesh that spans processes, every process
    must call this. Where XLA shares the tensors' memory, there is nothing to do.
    """
    owner = model_or_optimizer
    if isinstance(owner, nn.Module):
        tensors = [*owner.parameters(), *owner.buffers()]
        residence.release(t for t in tensors if not nn.parameter.is_lazy(t))
    elif isinstance(owner, torch.optim.Optimizer):
        params = [param for group in owner.param_groups for param in group["params"]]
        state = [value for param in params for value in owner.state.get(param, {}).values()]
        residence.release([*params, *state])
    else:
        cause = f"sync takes a module or an optimizer, and got a {type(owner).__name__}."
        raise OptionError(explain(cause, user_line(), "Pass the model or its optimizer."))


class FetchHook:
    """Fetches weights and optimizer state before PyTorch uses, saves or copies them."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        # The backend sees to a graph's inputs. Another tracer would record the fetch.
        compiler = torch.compiler
        if not (
            compiler.is_dynamo_compiling() or compiler.is_exporting() or torch.jit.is_tracing()
        ):
            residence.fetch_all()

    def __reduce__(self) -> Any:
        residence.fetch_all()
        return FetchHook, ()


def is_own_hook(hook: Any) -> bool:
    return isinstance(hook, FetchHook)


def fetch_before_use(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    hook = FetchHook()
    for module in model.modules():
        has_weights = any(True for _ in module.parameters()) or any(True for _ in module.buffers())
        if has_weights and not _torch.has_forward_pre_hook(module, FetchHook):
            module.register_forward_pre_hook(hook)
            module.register_state_dict_pre_hook(hook)
            module.register_load_state_dict_pre_hook(_fetch_before_loading)
            _torch.call_before_conversion(module, hook)
            _torch.copy_hooks_first(module)
    if not _torch.has_step_pre_hook(optimizer, FetchHook):
        optimizer.register_step_pre_hook(hook)
        optimizer.register_state_dict_pre_hook(hook)


def _fetch_before_loading(*args: Any) -> None:
    residence.fetch_all()


def fetching_on_use() -> AbstractContextManager[Any]:
    """For the user's code: fetches just the tensors that it uses, which may well be none."""
    return _FetchOnUse() if residence.ahead else nullcontext()


class _FetchOnUse(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The backend sees to a graph's inputs.
        if not torch.compiler.is_dynamo_compiling() and func not in _READ_NO_VALUES:
            with _torch.no_torch_function():
                residence.fetch(*pytree.tree_leaves((args, kwargs)))
        return func(*args, **(kwargs or {}))
