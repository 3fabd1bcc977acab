"""The user's loss function, as Dynamo is given it.

Dynamo traces the Python, so whatever the function reads is guarded and its side effects are
replayed. In place of running the graph that Dynamo found, the backend hands it to the step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch2xla._compat._torch import training
from torch2xla.compiler.cache.outlines import WholeOutline
from torch2xla.errors import Error, explain, user_line


class BadLoss(Error, ValueError):
    """The loss function's result cannot be trained on."""


@dataclass(frozen=True, eq=False)
class LossGraph:
    # Its results are the outputs of Dynamo's graph, then a gradient for each of `differentiated`.
    outline: WholeOutline
    # The positions of the inputs that the loss depends on.
    differentiated: tuple[int, ...]


Runner = Callable[[LossGraph, Sequence[Any]], Sequence[Any]]

# Dynamo's cache outlives a step, and so must not refer to one: it would keep the model alive.
current_runner: ContextVar[Runner] = ContextVar("current_runner")


def loss_of(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) and len(result) == 2 else result


def check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        cause = "loss_fn did not return a tensor, or a pair that starts with one."
        remedy = "Return loss or (loss, aux). For a Hugging Face model, that is its output's .loss."
    elif loss.numel() != 1 or not loss.is_floating_point():
        cause = f"The loss is a {loss.dtype}{list(loss.shape)} tensor, not one real number."
        remedy = "Reduce it, with .mean() for one."
    elif not loss.requires_grad:
        cause = "The loss does not depend on any parameter that requires a gradient."
        remedy = "Look for .detach(), torch.no_grad() or requires_grad_(False)."
    else:
        return
    raise BadLoss(explain(cause, user_line(), remedy))


def check_trains_something(params: Sized) -> None:
    if not len(params):
        cause = "The loss does not depend on any of the optimizer's parameters."
        raise BadLoss(explain(cause, user_line(), "Build the optimizer from this model."))


def call_plainly(loss_fn: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    return loss_fn(model, *args, **kwargs)


def call_marked(loss_fn: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    result = loss_fn(model, *args, **kwargs)
    training.break_if_gradients_were_set()
    loss = loss_of(result)
    if not isinstance(loss, Tensor):
        return result
    return mark_loss(loss) if loss is result else (mark_loss(loss), result[1])


def call_with_autograd(loss_fn: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    with _TracedLeaves():
        return call_marked(loss_fn, model, args, kwargs)


class _TracedLeaves(TorchFunctionMode):
    """Lets Dynamo trace a tensor's coming to require a gradient, which holds within the step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.requires_grad_:
            is_wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            # A parameter's flag has to outlast the step.
            if is_wanted and not args[0].requires_grad and not isinstance(args[0], nn.Parameter):
                return training.require_grad_in_graph(args[0])
        elif kwargs.get("requires_grad"):
            return training.require_grad_in_graph(func(*args, **{**kwargs, "requires_grad": False}))
        return func(*args, **kwargs)


@torch.compiler.allow_in_graph
def mark_loss(loss: Tensor) -> Tensor:
    return loss.clone()


def handing_over(graph: LossGraph, *_: Any) -> Callable[..., Any]:
    return lambda *inputs: current_runner.get()(graph, inputs)
