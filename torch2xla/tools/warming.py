"""`warm_up`, for wrappers and training steps."""

from __future__ import annotations

from typing import Any

from torch2xla._support.waiting import waiting
from torch2xla.errors import OptionError, explain, user_line
from torch2xla.module.api import compiler_of
from torch2xla.module.wrapper import wrap_module
from torch2xla.runtime.precompile import warm_graphs
from torch2xla.training.step import TrainStep


def warm_up(fast: Any) -> None:
    """Compiles every bucket between the smallest and largest sizes that `fast` has seen.

    It also waits for background compiles, and from then on no finer bucket is added, so calls in
    that range never wait. Weights, optimizer state and torch's random state stay as they are.
    """
    with waiting("warming up"):
        if isinstance(fast, TrainStep):
            warm_graphs(fast._fused.options)
            warm_graphs(fast._options)  # of a step that runs in pieces
            return
        if (compiler := compiler_of(fast)) is None:
            cause = f"warm_up takes a wrapper or a training step, and got a {type(fast).__name__}."
            remedy = "Pass what torch2xla.wrap or torch2xla.train_step returned."
            raise OptionError(explain(cause, user_line(), remedy))
        for rehearse in list(compiler.rehearsals):
            rehearse(lambda model: wrap_module(model, compiler))
        warm_graphs(compiler.settings.options)
