"""`train_step`: checks its arguments, and picks how each call runs."""

from __future__ import annotations

import numbers
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch2xla._compat._torch import training
from torch2xla.capture.dynamo.compiler import Entry
from torch2xla.capture.dynamo.frames import Backend
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.capture.functional import ReshapedInput
from torch2xla.capture.linking import Linked
from torch2xla.errors import Error, OptionError, UnsupportedError, explain, user_line
from torch2xla.module.api import unwrap
from torch2xla.module.wrapper import Wrapper
from torch2xla.runtime import fallback
from torch2xla.runtime.interrupts import Commit
from torch2xla.runtime.weights import is_own_hook, placement_of
from torch2xla.training.devices import Residency
from torch2xla.training.embedding_hooks import EmbeddingHooks
from torch2xla.training.errors import CannotFuse
from torch2xla.training.fused import FusedStep
from torch2xla.training.loss import call_marked, call_plainly, call_with_autograd, current_runner
from torch2xla.training.pieces import step_in_pieces
from torch2xla.training.progress import Progress
from torch2xla.training.rehearsal import check_optimizer


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fn: Callable[..., Any],
    accumulate: int = 1,
    max_grad_norm: float | None = None,
    **options: Any,
) -> TrainStep:
    """Compiles forward, backward, clipping and the optimizer's update into one XLA program.

    `step(*args, **kwargs)` returns what `loss_fn(model, *args, **kwargs)` does: a loss, or
    `(loss, aux)`. With `accumulate=n`, every n-th call updates the weights, by the mean gradient.
    """
    _require("model", model, isinstance(model, nn.Module), "a torch.nn.Module")
    is_optimizer = isinstance(optimizer, torch.optim.Optimizer)
    _require("optimizer", optimizer, is_optimizer, "a torch.optim.Optimizer")
    _require("loss_fn", loss_fn, callable(loss_fn), "a function of the model and a batch")
    is_count = isinstance(accumulate, numbers.Integral) and not isinstance(accumulate, bool)
    _require("accumulate", accumulate, is_count and accumulate > 0, "a whole number from 1 up")
    if max_grad_norm is not None:
        is_bound = isinstance(max_grad_norm, numbers.Real) and max_grad_norm > 0
        _require("max_grad_norm", max_grad_norm, is_bound, "a positive number, or None")
        max_grad_norm = float(max_grad_norm)
    settings = settings_for(model, options)
    frozen = settings.options.freeze
    _require("freeze", frozen, not frozen, "freeze=False, since training changes the weights")
    check_optimizer(optimizer)
    progress = Progress(optimizer, int(accumulate), max_grad_norm)
    return TrainStep(unwrap(model), loss_fn, progress, settings)


def settings_for(model: Any, options: Mapping[str, Any]) -> Settings:
    """A wrapper passes its own on."""
    inherited = model._xla_compiler.settings if isinstance(model, Wrapper) else Settings()
    return replace(inherited, given={**inherited.given, **options})


def _require(name: str, value: Any, ok: bool, expected: str) -> None:
    if not ok:
        shown = repr(value) if isinstance(value, (int, float, str)) else f"a {type(value).__name__}"
        cause = f"train_step's {name} cannot be {shown}."
        raise OptionError(explain(cause, user_line(), f"Pass {expected}."))


def _whole_loss(settings: Settings, with_autograd: bool) -> Entry:
    """A function of `(loss_fn, model, args, kwargs)` whose one graph goes to `current_runner`.

    The settings must have fullgraph=True. `with_autograd` is for a loss that takes gradients
    itself. It would slow the tracing of any other.
    """
    while_tracing = partial(training.loss_tracing, with_autograd)
    backend = Backend(partial(_compile, True), lambda: "loss", while_tracing)
    return Entry(call_with_autograd if with_autograd else call_marked, settings, backend)


def _compile(is_whole: bool, *args: Any) -> Linked:
    from torch2xla.training import loss_tracing  # which a start from records never needs

    return (loss_tracing.compile_whole if is_whole else loss_tracing.compile_piece)(*args)


class _NotOneGraph(CannotFuse):
    """Tracing the loss failed."""


class TrainStep:
    def __init__(
        self, model: nn.Module, loss_fn: Callable[..., Any], progress: Progress, settings: Settings
    ) -> None:
        self._model, self._loss_fn, self._progress = model, loss_fn, progress
        self._options = settings.options
        placement = placement_of(model.parameters(), self._options)
        self._residency = (
            Residency(model, progress.optimizer, placement, self._options) if placement else None
        )
        self._spans_processes = placement is not None and placement.spans_processes
        whole = replace(settings, fullgraph=True)
        self._fused = FusedStep(progress, whole.options, self._residency)
        self._whole_loss = _whole_loss(whole, with_autograd=False)
        self._with_autograd = _whole_loss(whole, with_autograd=True)
        self._embedding_hooks = EmbeddingHooks(model)
        self._loss_in_pieces = Entry(
            call_plainly, settings, Backend(partial(_compile, False), lambda: "loss in pieces")
        )
        # Why the loss cannot be traced as one graph. Finding that out again would be slow.
        self._graph_break: str | None = None
        self._reported: set[str] = set()
        self._lock = threading.RLock()

    @property
    def grad_norm(self) -> Tensor | None:
        """The 2-norm of the latest update's gradients, before clipping. None before the first."""
        return self._progress.grad_norm

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._residency is not None:
            args, kwargs = self._residency.batch((args, kwargs))
        call = (self._loss_fn, self._model, args, kwargs)
        with self._lock, torch.enable_grad():
            reason = self._graph_break or self._obstacle()
            is_graph_break = False
            if reason is None:
                try:
                    return self._call_fused(call)
                except CannotFuse as error:
                    reason, is_graph_break = str(error), isinstance(error, _NotOneGraph)
            self._check_may_split(reason)
            # If the loss itself raises, it does so here, and the next call may well be whole.
            result = step_in_pieces(
                lambda: self._loss_in_pieces(*call), self._model, self._progress
            )
            if is_graph_break:
                self._graph_break = reason
            self._warn(reason)
            return result

    def _check_may_split(self, reason: str) -> None:
        if self._spans_processes:
            remedy = "On a mesh that spans processes, it has to be."
            raise UnsupportedError(explain(_cause(reason), user_line(), remedy))
        if self._options.strict:
            remedy = "Remove strict=True to run it as several programs."
            raise UnsupportedError(explain(_cause(reason), user_line(), remedy))

    def _obstacle(self) -> str | None:
        if isinstance(self._model, nn.parallel.DistributedDataParallel):
            return "DistributedDataParallel exchanges gradients in PyTorch"
        if not all(map(is_own_hook, training.step_hooks(self._progress.optimizer))):
            return "the optimizer has step hooks"
        if name := training.replaced_method(self._progress.optimizer):
            return f"the optimizer's {name} was replaced on the object"
        return None

    def _call_fused(self, call: tuple[Any, ...]) -> Any:
        ran = False

        def run(*arguments: Any) -> Any:
            nonlocal ran
            ran = True
            return self._fused(*arguments)

        token = current_runner.set(run)
        try:
            # Ctrl-C waits for the optimizer's counts too.
            with Commit(), self._embedding_hooks.untraced():
                result = self._whole_loss(*call)
        except (training.DynamoError, *training.GRAPH_BREAKS) as error:
            if ran or not self._may_trace_again(error):
                raise
            self._whole_loss = self._with_autograd
            return self._call_fused(call)
        finally:
            current_runner.reset(token)
        # Dynamo was switched off, or found no tensor work to do.
        return result if ran else step_in_pieces(lambda: result, self._model, self._progress)

    def _may_trace_again(self, error: Exception) -> bool:
        """After tracing failed. False if the error is for the user."""
        if isinstance(error, (CannotFuse, ReshapedInput)):
            raise _NotOneGraph(str(error)) from error
        if isinstance(error, Error):
            return False
        # In the second try, even a backward pass that eager can take may fail on fake tensors.
        if self._whole_loss is not self._with_autograd:
            if not isinstance(error, training.GRAPH_BREAKS):
                return False
            if re.search("autograd.grad|requires_grad", str(error)):
                return True
        raise _NotOneGraph(_describe_break(error)) from error

    def _warn(self, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            remedy = "The model runs as several XLA programs, and the optimizer in PyTorch."
            fallback.warn(_cause(reason), user_line(), remedy, stacklevel=3)


def _cause(reason: str) -> str:
    return f"This training step cannot be one XLA program: {reason}."


def _describe_break(error: Exception) -> str:
    text = str(error).strip()
    return f"Dynamo cannot trace it whole ({text.splitlines()[0]}), at {user_line(text)}"
