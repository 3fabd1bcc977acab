"""A training step that follows the Trainer's own count of batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch2xla.capture.dynamo.settings import Settings
from torch2xla.runtime import weights
from torch2xla.training.progress import DirectedProgress
from torch2xla.training.step import TrainStep


class TrainerStep(TrainStep):
    _progress: DirectedProgress

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        accumulate: int,
        max_grad_norm: float | None,
        settings: Settings,
    ) -> None:
        super().__init__(
            model, _share_of_loss, DirectedProgress(optimizer, accumulate, max_grad_norm), settings
        )
        self.recipe = (model, optimizer, accumulate, max_grad_norm)
        if self._residency is not None:
            self._residency.trusts_batches = True

    def take(self, updates: bool, *args: Any) -> Tensor:
        """Takes the arguments of `_share_of_loss`, after the model."""
        self._progress.updates_next = updates
        with self._progress.totals_out_of_grad():
            return self(*args)

    def leaves_to_stock(self, reason: str | None) -> bool:
        """Whether this batch's gradients have to go to `.grad`, for the stock loop to finish."""
        is_ours = self._progress.follow_grad()
        if not self._progress.pending:
            reason = reason or self._uneven_clipping()
        if reason is None and is_ours:
            return False
        reason = reason or "gradients were put in .grad between batches"
        self._check_may_split(reason)
        self._warn(reason)
        weights.fetch(*self._progress.give_up_totals())
        return True

    def _uneven_clipping(self) -> str | None:
        """The Trainer clips and clears the model's gradients, and a step the optimizer's."""
        ours, theirs = (
            {id(param) for param in params if param.requires_grad}
            for params in (self._progress.parameters().values(), self._model.parameters())
        )
        if ours == theirs:
            return None
        return "the optimizer's parameters are not just those of the model that require gradients"


def _share_of_loss(
    model: nn.Module, compute_loss: Callable[..., Any], inputs: Any, items: Any, divisor: Tensor
) -> Any:
    loss = compute_loss(model, inputs, num_items_in_batch=items)
    return loss / divisor if isinstance(loss, Tensor) else loss
