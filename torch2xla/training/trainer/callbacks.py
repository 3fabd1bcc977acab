"""Gives the Trainer's callbacks what they would see in the stock loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.trainer_callback import CallbackHandler, TrainerCallback

from torch2xla._compat import _torch
from torch2xla._compat._torch import pytree
from torch2xla.runtime.weights import residence

# At these events the stock loop has gradients in `.grad`, and at the first the old weights too.
_INSIDE_THE_UPDATE = ("on_pre_optimizer_step", "on_optimizer_step")

_READ_NO_VALUES = {
    *(Tensor.numel, Tensor.nelement, Tensor.size, Tensor.dim, Tensor.element_size, Tensor.stride),
    *(Tensor.__hash__, Tensor.__len__, Tensor.requires_grad_, Tensor.is_floating_point),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad")
    ),
}


class Callbacks(CallbackHandler):
    def __init__(self, stock: CallbackHandler, accelerator: Any) -> None:
        self.__dict__.update(vars(stock))
        self._accelerator = accelerator
        # Whether the latest batch's program has updated the weights already.
        self.has_updated = False

    def reason_for_gradients(self) -> str | None:
        """Why the update cannot be part of the step's program, if a callback is the cause."""
        for callback in self.callbacks:
            for event in _INSIDE_THE_UPDATE:
                method = getattr(callback, event)
                if getattr(method, "__func__", None) is not getattr(TrainerCallback, event):
                    return f"{type(callback).__name__}.{event} may read the gradients"
        return None

    def call_event(self, *args: Any, **kwargs: Any) -> Any:
        with _FetchOnUse() if residence.ahead else nullcontext():
            return super().call_event(*args, **kwargs)

    # Between these two events the loop steps the optimizer, which would fetch every weight from
    # its device, run its hooks and count a second step. Accelerate skips that, as in accumulation.
    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        control = super().on_pre_optimizer_step(*args, **kwargs)
        self._accelerator.sync_gradients = not self.has_updated
        return control

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        self.resume_optimizer()
        return super().on_optimizer_step(*args, **kwargs)

    def resume_optimizer(self) -> None:
        if self.has_updated:
            self._accelerator.sync_gradients, self.has_updated = True, False


class _FetchOnUse(TorchFunctionMode):
    """Fetches just the tensors that a callback uses, so one that only logs moves no weights."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The backend sees to a graph's inputs.
        if not torch.compiler.is_dynamo_compiling() and func not in _READ_NO_VALUES:
            with _torch.no_torch_function():
                residence.fetch(*pytree.tree_leaves((args, kwargs)))
        return func(*args, **(kwargs or {}))
