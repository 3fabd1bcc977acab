"""Decides that work runs in PyTorch in place of XLA, counts it, and tells the user."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import autograd
from torch2xla._support import counters
from torch2xla.compiler.building import Builder
from torch2xla.compiler.cache.outlines import Outline
from torch2xla.compiler.lowering.support import remedy_for
from torch2xla.compiler.targets import forks
from torch2xla.errors import (
    CompileError,
    FallbackWarning,
    UnsupportedError,
    explain,
    summary,
    user_line,
)
from torch2xla.graph.facts import Origin
from torch2xla.graph.ops import shares_a_seed, where
from torch2xla.runtime import weights
from torch2xla.runtime.overlap import OverlapError

_SUCH_CALLS = "Such calls run in PyTorch."


class Reason(NamedTuple):
    # Empty where the user has asked to see PyTorch's ops, and needs no warning.
    cause: str
    remedy: str = ""
    outcome: str = _SUCH_CALLS
    # In the user's code. By default, the line that is running.
    line: str | None = None
    fails_strict: bool = True
    # Whether one warning does for all lines, since one loss leads through many graphs.
    is_said_once: bool = False


OBSERVED = Reason("")
TANGENT = Reason(
    "This call has a forward-mode tangent, which a compiled graph would drop.",
    "For XLA, compile torch.func.jvp.",
)
TRANSFORM = Reason(
    "This call is inside a torch.func transform.",
    "For XLA, wrap the transformed function.",
    fails_strict=False,
)
SECOND_ORDER = Reason(
    "A gradient of this compiled code is differentiated again.",
    "For XLA, compute the gradient inside train_step's loss.",
    "The second-order pass runs in PyTorch.",
    is_said_once=True,
)
INTERMEDIATE = Reason(
    "autograd.grad is asked for a gradient by a value from the middle of this graph.",
    "For XLA, call torch._dynamo.graph_break() after computing that value.",
)
ODD_GRADIENT = Reason(
    "The backward pass of this compiled code got batched, dual or subclass gradients.",
    outcome="Such passes run in PyTorch.",
)
_FORKED = Reason(
    "This process was forked after XLA started.", forks.FORK_REMEDY, "This model runs in PyTorch."
)

# A line is reported once, however often Dynamo recompiles it.
_reported: set[tuple[str, str | None]] = set()


def for_python(args: Any) -> Reason | None:
    """Why Dynamo must not see a call. It would give up on the function for good."""
    if _torch.transforms_active():
        return TRANSFORM
    if _torch.has_tangent(args):
        return TANGENT
    return OBSERVED if _torch.observing_mode_active() else None


def for_new_frame() -> Reason | None:
    """The same for code that Dynamo is about to trace, where a tangent may be on any tensor."""
    if _torch.transforms_active():
        return TRANSFORM
    return TANGENT if autograd.in_forward_mode() else None


def for_graph(outline: Outline, strict: bool) -> Reason | None:
    """Why no part of a captured graph may run on XLA now."""
    if forks.is_forked_child:
        # PyTorch's own thread pool does not survive a fork either. DataLoader turns it off.
        if strict or torch.get_num_threads() > 1:
            forks.refuse_in_forked_child("run a compiled model")
        return _FORKED
    if _torch.observing_mode_active() and not any(map(shares_a_seed, outline.graph.nodes)):
        return OBSERVED
    return None


def for_new_shape(builder: Builder, unpadded: Sequence[Origin]) -> Reason | None:
    """None if a shape with no program must be compiled at once."""
    if (
        builder.options.strict
        or builder.contract.always_compiles
        # PyTorch would need every weight back from the device.
        or builder.placement is not None
        # PyTorch would draw other random numbers from the same seed.
        or builder.outline.is_random
    ):
        return None
    cause, line = "This call has a new shape, and XLA compiles each shape anew.", None
    if unpadded:
        cause = f"This call has a new shape, which cannot be padded because of {unpadded[0].op}."
        line = user_line(unpadded[0].stack_trace)
    remedy = 'Pass new_shapes="compile" to compile each at once.'
    return Reason(cause, remedy, "It runs in PyTorch.", line)


def for_failed_compile(graph: fx.Graph, problem: str) -> Reason:
    first = next((node for node in graph.nodes if node.op == "call_function"), None)
    cause = f"The graph that starts with {first and first.target} could not be compiled: {problem}."
    return Reason(cause, "Please report this.", "It runs in PyTorch.", first and where(first))


def untraced(module: fx.GraphModule, error: Exception, line: str | None, strict: bool) -> Any:
    """What runs a Dynamo graph that torch could not trace to aten ops."""
    cause = f"torch could not trace this graph to aten ops: {summary(error)}"
    line = user_line(str(error)) if "Original traceback" in str(error) else line
    if strict:
        raise CompileError(explain(cause, line, "Remove strict=True to run it.")) from error
    return instead(module, Reason(cause, outcome="It runs in PyTorch.", line=line), strict)


def instead(module: fx.GraphModule, reason: Reason, strict: bool) -> Callable[..., Any]:
    """Runs Dynamo's own graph for every call."""
    announce(reason, strict)
    return lambda *args: run_in_torch(module, args)


def guarded(compiled: Callable[..., Any], module: Callable[..., Any], strict: bool) -> Any:
    """Runs Dynamo's own graph for the calls that no aten graph would answer as eager does."""

    def run(*args: Any) -> Any:
        if _torch.has_tangent(args):
            return run_in_torch(module, args, TANGENT, strict)
        try:
            return compiled(*args)
        except OverlapError as error:
            if strict:
                raise
            cause, *_, remedy = str(error).splitlines()
        return run_in_torch(module, args, Reason(cause, remedy))

    return run


def leave_to_python(reason: Reason, strict: bool = False) -> None:
    """Before the user's own code runs, which may read any weight."""
    with autograd.outside_transforms():
        run_in_torch(weights.fetch_all, (), reason, strict)


def run_in_torch(
    function: Callable[..., Any],
    args: Sequence[Any],
    reason: Reason | None = None,
    strict: bool = False,
) -> Any:
    """The door through which a call leaves for PyTorch. Give any reason not yet announced."""
    if reason:
        announce(reason, strict)
    counters.count("torch_calls")
    weights.fetch(*args)
    return function(*args)


def announce(reason: Reason, strict: bool = False) -> None:
    cause, remedy, outcome, line, fails_strict, is_said_once = reason
    is_said = is_said_once and any(cause == said for said, _ in list(_reported))
    if cause and (strict or not is_said):
        report(cause, line or user_line(), outcome, strict and fails_strict, remedy)


def report(cause: str, line: str | None, outcome: str, strict: bool, remedy: str = "") -> None:
    """Warns once for each cause and line of what happens instead. Under `strict`, raises."""
    if strict:
        remedy = f"Remove strict=True to run this in PyTorch. {remedy}"
        raise UnsupportedError(explain(cause, line, remedy.strip()))
    if (cause, line) not in _reported:
        warn(cause, line, f"{outcome} {remedy}".strip())
        _reported.add((cause, line))


def warn(cause: str, line: str | None, outcome: str, stacklevel: int = 2) -> None:
    """For a caller that has its own rule for how often to say it."""
    warnings.warn(explain(cause, line, outcome), FallbackWarning, stacklevel + 1)


def report_ops(fallbacks: Iterable[tuple[Origin, str]], strict: bool) -> None:
    first_uses: dict[str, tuple[str | None, str]] = {}
    for origin, reason in fallbacks:
        first_uses.setdefault(origin.op, (origin.stack_trace, reason))
    outcome = "It runs in PyTorch, between XLA programs."
    for op, (stack_trace, reason) in first_uses.items():
        report(f"{op} {reason}.", user_line(stack_trace), outcome, strict, remedy_for(reason))


def forget_reports() -> None:
    _reported.clear()
