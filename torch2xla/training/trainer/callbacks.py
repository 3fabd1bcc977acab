"""Gives the Trainer's callbacks what they would see in the stock loop."""

from __future__ import annotations

from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback

from torch2xla.runtime import weights

# At these events the stock loop has gradients in `.grad`, and at the first the old weights too.
_INSIDE_THE_UPDATE = ("on_pre_optimizer_step", "on_optimizer_step")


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
        with weights.fetching_on_use():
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
