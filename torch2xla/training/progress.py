"""What a training step remembers between calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torch2xla._compat._torch import training


class Progress:
    """Parameters are known by their ids, since tensors compare by value."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, accumulate: int, max_grad_norm: float | None
    ) -> None:
        self.optimizer, self.accumulate, self.max_grad_norm = optimizer, accumulate, max_grad_norm
        # What each call's gradient is divided by.
        self.divisor = accumulate
        self.grad_norm: Tensor | None = None
        # The parameters that have had a gradient since the last update.
        self.pending: set[int] = set()
        self._calls = 0
        self._totals: dict[Tensor, Tensor] = {}

    @property
    def is_last(self) -> bool:
        """Whether the coming call updates the weights."""
        return self._calls == self.accumulate - 1

    def parameters(self) -> dict[int, Tensor]:
        return {id(p): p for group in self.optimizer.param_groups for p in group["params"]}

    def total(self, param: Tensor) -> Tensor:
        """The accumulated gradient. An update leaves it as zeros."""
        total = self._totals.get(param)
        if total is None or (total.dtype, total.device) != (param.dtype, param.device):
            total = torch.zeros_like(param) if total is None else total.to(param)
            self._totals[param] = total
        return total

    def advance(self, trained: Iterable[int], grad_norm: Tensor | None) -> None:
        if self.is_last:
            self.grad_norm, self.pending, self._calls = grad_norm, set(), 0
        else:
            self.pending.update(trained)
            self._calls += 1
        training.note_step_taken(self.optimizer)


class DirectedProgress(Progress):
    """For a caller that scales each loss itself, and says which call is to update the weights.

    Between calls each accumulated gradient is in `.grad`, where the caller may edit or drop it.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, accumulate: int, max_grad_norm: float | None
    ) -> None:
        super().__init__(optimizer, accumulate, max_grad_norm)
        self.divisor, self.updates_next = 1, True

    @property
    def is_last(self) -> bool:
        return self.updates_next

    @contextmanager
    def totals_out_of_grad(self) -> Iterator[None]:
        """For a call. XLA writes in place only to a tensor that nothing else holds."""
        for param in self._totals:
            param.grad = None
        try:
            yield
        finally:
            for param, total in self._totals.items():
                if id(param) in self.pending:
                    param.grad = total

    def follow_grad(self) -> bool:
        """Forgets each total that has left `.grad`. False if another tensor is there."""
        is_ours = True
        for key, param in self.parameters().items():
            grad = param.grad
            if key in self.pending and grad is not self._totals[param]:
                self.pending.remove(key)
                del self._totals[param]
            is_ours &= grad is None or key in self.pending
        return is_ours

    def give_up_totals(self) -> list[Tensor]:
        """They stay in `.grad`."""
        totals, self._totals, self.pending = list(self._totals.values()), {}, set()
        return totals
