"""Private names of transformers' Trainer. Only `torch2xla.Trainer` imports this."""

from __future__ import annotations

from typing import Any

import transformers
from torch import Tensor

# Early releases of transformers 5 work the norm out inside their training loop.
HAS_GRAD_NORM_METHOD = hasattr(transformers.Trainer, "_get_grad_norm")
# The methods that a compiled step stands in for, or in which the stock loop has gradients.
SEE_GRADIENTS = (
    *("training_step", "_clip_grad_norm", "_get_grad_norm", "_prepare_context_parallel_inputs"),
    *("_inner_training_loop", "_run_epoch"),
)


class StockTrainer(transformers.Trainer):
    # The norm to log, if the latest update left no gradients in `.grad` to work it out from.
    _known_grad_norm: Tensor | None = None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        known = self._known_grad_norm
        return super()._get_grad_norm(model, grad_norm if known is None else known)


def prepare_inputs(trainer: Any, inputs: Any) -> Any:
    return trainer._prepare_inputs(inputs)
