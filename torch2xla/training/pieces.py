"""The step as an ordinary loop, for what cannot be one program. The model still runs on XLA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch2xla._compat import _torch
from torch2xla._compat._torch import autograd, pytree, training
from torch2xla.runtime import weights
from torch2xla.runtime.interrupts import Commit
from torch2xla.training.loss import check_loss, check_trains_something, loss_of
from torch2xla.training.progress import Progress


def step_in_pieces(forward: Callable[[], Any], model: torch.nn.Module, progress: Progress) -> Any:
    weights.fetch_all()
    params = progress.parameters()
    users_grads = [(param, param.grad) for param in params.values()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        for param in params.values():
            param.grad = None
        try:
            result = forward()
            _backward(loss_of(result), progress)
        except BaseException:
            weights.fetch_all()
            with torch.no_grad():
                for buffer, before in buffers:
                    buffer.copy_(before)
            raise
        with _torch.no_autocast(), Commit() as commit:
            commit.begin()
            _update(params, progress)
    finally:
        for param, grad in users_grads:
            param.grad = grad
    return pytree.tree_map_only(Tensor, Tensor.detach, result)


def _backward(loss: Any, progress: Progress) -> None:
    check_loss(loss)
    params = [param for param in progress.parameters().values() if param.requires_grad]
    check_trains_something(params)
    with _torch.no_autocast():
        (loss / progress.divisor).backward(inputs=None if _needs_all(loss, params) else params)
    check_trains_something([param for param in params if param.grad is not None])


def _needs_all(loss: Tensor, params: list[Tensor]) -> bool:
    """Whether a backward pass to these alone would skip a hook, or fail a reentrant checkpoint."""
    ours = set(map(id, params))
    for node in autograd.nodes_behind([loss]):
        leaf = getattr(node, "variable", None)
        if leaf is not None and id(leaf) not in ours and training.has_gradient_hooks(leaf):
            return True
        if node.name() == "CheckpointFunctionBackward":
            return True
    return False


def _update(params: dict[int, Tensor], progress: Progress) -> None:
    if not progress.is_last:
        reached = {key: param for key, param in params.items() if param.grad is not None}
        for param in reached.values():
            progress.total(param).add_(param.grad)  # type: ignore[arg-type]
        progress.advance(reached, None)
        return
    pending = [param for key, param in params.items() if key in progress.pending]
    for param in pending:
        total = progress.total(param)
        param.grad = total.clone() if param.grad is None else total + param.grad
    grads = [param.grad for param in params.values() if param.grad is not None]
    norm = torch.nn.utils.get_total_norm(
        [g.coalesce().values() if g.is_sparse else g for g in grads]
    )
    if progress.max_grad_norm is not None:
        torch.nn.utils.clip_grads_with_norm_(params.values(), progress.max_grad_norm, norm)
    progress.optimizer.step()
    for param in pending:
        progress.total(param).zero_()
    progress.advance((), norm)
