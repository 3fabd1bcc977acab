"""Brings values that are ahead on a device back into their tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from torch2xla._compat import _torch
from torch2xla.errors import OptionError, explain, user_line
from torch2xla.runtime.weights import residence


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
        if not torch.compiler.is_dynamo_compiling():  # the backend sees to a graph's inputs
            residence.fetch_weights()

    def __reduce__(self) -> Any:
        residence.fetch_weights()  # torch.save writes storages last
        return FetchHook, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> FetchHook:
        if residence.fetch_weights():
            # A module's tensors are copied before its hooks. The memo lists the originals.
            with torch.no_grad():
                for original in memo.get(id(memo), ()):
                    if residence.residents(original):
                        memo[id(original)].copy_(original)
        return self


def fetch_before_use(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    hook = FetchHook()
    for module in model.modules():
        has_weights = any(True for _ in module.parameters()) or any(True for _ in module.buffers())
        if has_weights and not _torch.has_forward_pre_hook(module, FetchHook):
            module.register_forward_pre_hook(hook)
            module.register_state_dict_pre_hook(hook)
            module.register_load_state_dict_pre_hook(_fetch_before_loading)
    if not _torch.has_step_pre_hook(optimizer, FetchHook):
        optimizer.register_step_pre_hook(hook)
        optimizer.register_state_dict_pre_hook(hook)


def _fetch_before_loading(*args: Any) -> None:
    """A load may be partial, and the rest must not be taken for current."""
    residence.fetch_weights()
