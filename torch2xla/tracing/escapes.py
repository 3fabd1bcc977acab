"""The cases in which no aten graph would give eager's answer, so that Dynamo's own has to run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import aot
from torch2xla.errors import CompileError, Error, explain, summary, user_line
from torch2xla.graph.capture import stack_trace
from torch2xla.options import Options
from torch2xla.runtime import fallback
from torch2xla.runtime.overlap import OverlapError
from torch2xla.tracing.aot import to_aten
from torch2xla.tracing.direct import Build

_OUTCOME = "Such calls run in PyTorch."


def traced_or_in_torch(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    build: Build,
    options: Options,
    weights: Collection[int],
) -> Callable[..., Any]:
    strict = options.strict
    if (name := aot.function_inlined_under_grad(module)) is not None:
        cause = f"Under torch.func's gradients, Dynamo would ignore the backward of {name}."
        fallback.report(cause, _first_line(module), _OUTCOME, strict)
        raise aot.SkipFrame(cause)
    try:
        compiled = to_aten(module, inputs, build, options, weights)
    except (Error, *aot.FOR_DYNAMO):
        raise
    except Exception as error:
        cause = f"torch could not trace this graph to aten ops: {summary(error)}"
        line = user_line(str(error)) if "Original traceback" in str(error) else _first_line(module)
        if strict:
            raise CompileError(explain(cause, line, "Remove strict=True to run it.")) from error
        fallback.report(cause, line, "It runs in PyTorch.", strict)
        return lambda *args: fallback.run_in_torch(module, args)

    def run(*args: Any) -> Any:
        if _torch.has_tangent(args):
            report_tangent(strict)
        else:
            try:
                return compiled(*args)
            except OverlapError as error:
                if strict:
                    raise
                cause, *_, remedy = str(error).splitlines()
                fallback.report(cause, user_line(), _OUTCOME, strict, remedy)
        return fallback.run_in_torch(module, args)

    return run


def report_tangent(strict: bool) -> None:
    cause = "This call has a forward-mode tangent, which a compiled graph would drop."
    fallback.report(cause, user_line(), _OUTCOME, strict, "For XLA, compile torch.func.jvp.")


def _first_line(module: fx.GraphModule) -> str | None:
    # In torch 2.11 an input has a trace too, which can end in the wrapper.
    calls = (node for node in module.graph.nodes if node.op != "placeholder")
    return user_line(next(filter(None, map(stack_trace, calls)), None))
