"""The subclass. The loop is still transformers' own: only the work of each batch is replaced."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch2xla._compat import _trainer
from torch2xla._compat._torch import training
from torch2xla.capture.dynamo.compiler import Compiler
from torch2xla.module.api import unwrap
from torch2xla.module.wrapper import wrap_module
from torch2xla.runtime import weights
from torch2xla.training.trainer import arguments
from torch2xla.training.trainer.callbacks import Callbacks
from torch2xla.training.trainer.step import TrainerStep

_STOCK = ("transformers.", "accelerate.", "torch2xla.")


class Trainer(_trainer.StockTrainer):
    """A `transformers.Trainer` whose steps each run as one XLA program, as in `train_step`.

    `xla` is a dict of the backend's options, such as `{"mesh": mesh, "shardings": "fsdp"}`. The
    other arguments are the stock Trainer's, and one that cannot be honoured is an error.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: Any = None,
        *others: Any,
        xla: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> None:
        self._xla_settings = arguments.checked_settings(model, xla)
        self._xla_compiler = Compiler(arguments.for_evaluation(self._xla_settings))
        self._xla_step: TrainerStep | None = None
        arguments.check_before_setup(args)
        super().__init__(model if model is None else unwrap(model), args, *others, **named)
        arguments.check_after_setup(self, self._xla_settings.options)
        self.callback_handler: Callbacks = Callbacks(self.callback_handler, self.accelerator)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self.callback_handler.resume_optimizer()
            weights.fetch_all()

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        model, callbacks = unwrap(model), self.callback_handler
        step = self._step_for(model)
        callbacks.has_updated, self._known_grad_norm = False, None
        updates = self.accelerator.sync_gradients
        if step.leaves_to_stock(self._overridden() or callbacks.reason_for_gradients()):
            return super().training_step(self._wrapped(model), inputs, num_items_in_batch)
        model.train()
        inputs = _trainer.prepare_inputs(self, inputs)
        # A tensor, so that the short last step of an epoch needs no program of its own.
        divisor = torch.tensor(self._divisor(num_items_in_batch), device=self.args.device)
        with self.compute_loss_context_manager():
            loss = step.take(updates, self.compute_loss, inputs, num_items_in_batch, divisor)
        if updates:
            callbacks.has_updated, self._known_grad_norm = True, step.grad_norm
        every = self.args.torch_empty_cache_steps
        if every is not None and self.state.global_step % every == 0 and loss.is_cuda:
            torch.cuda.empty_cache()
        return loss

    def prediction_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(self._wrapped(unwrap(model)), *args, **kwargs)

    def _overridden(self) -> str | None:
        """A subclass that edits `.grad`, or takes two backward passes, would be silently wrong."""
        watched = [
            (self, _trainer.SEE_GRADIENTS),
            (self.accelerator, ("backward", "clip_grad_norm_")),
        ]
        for owner, names in watched:
            for holder, name in itertools.product((owner, *type(owner).__mro__), names):
                method = vars(holder).get(name)
                if method is not None and not training.module_of(method).startswith(_STOCK):
                    kind = holder if isinstance(holder, type) else type(holder)
                    return f"{kind.__name__}.{name} may use the gradients"
        replaced = training.replaced_method(self.optimizer)
        return replaced and f"the optimizer's {replaced} was replaced on the object"

    def _divisor(self, num_items_in_batch: Tensor | int | None) -> int:
        """1 if the loss is already this batch's share of the step's, by a count of its tokens."""
        is_share = getattr(self, "loss_is_scaled_for_ga", None)
        if is_share is None:
            counts = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            is_share = counts or self.compute_loss_func is not None
        return 1 if is_share else self.current_gradient_accumulation_steps

    def _step_for(self, model: nn.Module) -> TrainerStep:
        """`model_init` and hyperparameter searches replace the model and the optimizer."""
        # Accelerate has put an optimizer of its own around the real one.
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        bound = self.args.max_grad_norm
        recipe = (
            model,
            optimizer,
            self.args.gradient_accumulation_steps,
            float(bound) if bound is not None and bound > 0 else None,
        )
        if self._xla_step is None or self._xla_step.recipe != recipe:
            arguments.check_traceable("create_optimizer", optimizer)
            self._xla_step = TrainerStep(*recipe, self._xla_settings)
        return self._xla_step

    def _wrapped(self, model: nn.Module) -> nn.Module:
        return wrap_module(model, self._xla_compiler)
