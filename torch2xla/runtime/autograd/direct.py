"""Calls AOTAutograd's graphs without its run-time wrappers, which most graphs do not need.

Such graphs can be cached by themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torch2xla._compat import _torch
from torch2xla._compat._torch import aot, autograd
from torch2xla.compiler.cache.outlines import WholeOutline
from torch2xla.graph.facts import Role
from torch2xla.graph.ops import inputs_with, outputs, placeholders
from torch2xla.graph.spec import TensorSpec, spec_of
from torch2xla.runtime.autograd.backward import Backward, missing_among
from torch2xla.runtime.autograd.replay import Call, Replay, are_plain
from torch2xla.runtime.compiled_graph import Run


@dataclass(frozen=True)
class Traced:
    # The forward graph, and any backward one. That takes saved numbers, saved tensors, tangents.
    outlines: list[WholeOutline]
    # How many of the forward graph's outputs are results, or None if all are.
    result_count: int | None
    # For each output that needs a gradient, the strides that its tangent was traced with.
    tangents: dict[int, list[int]]
    # The inputs that are written, each with whether its old value matters to the results.
    written: dict[int, bool]
    # How many of the forward graph's last outputs are its random draws.
    draw_count: int
    # For each input that is a tensor subclass, the attributes that the graph takes in its place.
    parts: list[list[str]]

    def is_consistent(self) -> bool:
        """Whether the graphs take and give nothing but what `as_callable` passes."""
        input_count = sum(len(paths) or 1 for paths in self.parts)
        forward, backward = self.outlines[0].graph, self.outlines[-1].graph
        if len(placeholders(forward)) != input_count or forward is backward:
            return len(placeholders(forward)) == input_count
        saved = outputs(forward)[self.result_count :]
        del saved[len(saved) - self.draw_count :]
        saved.sort(key=lambda node: isinstance(spec_of(node), TensorSpec))
        taken = placeholders(backward)
        return (
            not any(self.parts)
            and len(taken) == len(saved) + len(self.tangents)
            and all(a.name == b.name for a, b in zip(saved, taken, strict=False))
            and len(outputs(backward)) == input_count
            and not inputs_with(backward, Role.STATE)
        )


def as_callable(
    traced: Traced, runs: Sequence[Any], examples: Sequence[Any], replay: Replay
) -> Callable[..., Any]:
    call = _Differentiable(traced, replay, *runs) if len(runs) > 1 else _plain(runs[0], examples)
    if any(traced.parts):
        call = _taking_parts(call, traced.parts)
    specs = traced.outlines[0].results[: traced.result_count]
    dynamic = {
        i: dims
        for i, spec in enumerate(specs)
        if (dims := {d for d, n in enumerate(getattr(spec, "shape", ())) if not isinstance(n, int)})
    }

    def with_marks(*args: Any) -> Any:
        results = call(*args)
        for i, dims in dynamic.items():
            aot.pass_on_dynamic_dims(results[i], dims)
        return results

    return with_marks if dynamic else call


def _taking_parts(call: Callable[..., Any], parts: list[list[str]]) -> Callable[..., Any]:
    getters = [
        (i, path and attrgetter(path)) for i, own in enumerate(parts) for path in own or [""]
    ]

    def with_parts(*args: Any) -> Any:
        with _torch.no_torch_function():
            plain = [get(args[i]) if get else args[i] for i, get in getters]
        return call(*plain)

    return with_parts


def _plain(run: Run, examples: Sequence[Any]) -> Callable[..., Any]:
    is_tracked = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in examples)
    if not is_tracked and not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return lambda *args: run(list(args))

    def untracked(*args: Any) -> Any:
        with torch.no_grad(), _torch.no_autocast():
            return run(list(args))

    return untracked


class _Differentiable:
    def __init__(self, traced: Traced, replay: Replay, forward: Run, backward: Backward) -> None:
        self.forward, self.backward, self.replay = forward, backward, replay
        self.written, self.draw_count = traced.written, traced.draw_count
        self.result_count = traced.result_count
        self.orders = {
            i: sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
            for i, strides in traced.tangents.items()
        }
        self.no_gradient = [i for i, grad in enumerate(backward.outline.results) if grad is None]

    def __call__(self, *args: Any) -> Any:
        inputs = list(args)
        # Autograd would otherwise go on into the history of an input that gets no gradient.
        for i in self.no_gradient:
            if getattr(args[i], "grad_fn", None):
                inputs[i] = args[i].detach()
        return CompiledFunction.apply(self, Call(self.replay, args, self.written), *inputs)

    def differentiated(self, _: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        return [results[i] for i in self.orders]


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Differentiable, call: Call, *args: Any) -> tuple[Any, ...]:
        with _torch.no_autocast():
            values = graphs.forward(list(args))
        given = set(map(id, args))
        # The views that the graph made of its own results are none of autograd's business.
        values = [
            v.detach()
            if isinstance(v, Tensor) and v._base is not None and id(v) not in given
            else v
            for v in values
        ]
        results, saved = values[: graphs.result_count], values[graphs.result_count :]
        ctx.graphs, ctx.call = graphs, call
        ctx.numbers = [v for v in saved if v is not None and not isinstance(v, Tensor)]
        ctx.likes = [(results[i].shape, results[i].dtype, results[i].device) for i in graphs.orders]
        ctx.save_for_backward(*(v for v in saved if v is None or isinstance(v, Tensor)))
        others = (v for i, v in enumerate(results) if i not in graphs.orders)
        ctx.mark_non_differentiable(*(v for v in others if isinstance(v, Tensor)))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        graphs, call, saved = ctx.graphs, ctx.call, ctx.saved_tensors
        if saved and not autograd.keeps_graph():  # with nothing saved, it may run again
            ctx.call = None
        tangents, first_draw = [grads[i] for i in graphs.orders], len(saved) - graphs.draw_count
        call.draws, call.differentiated = saved[first_draw:], graphs.differentiated
        if not are_plain(tangents):
            return None, None, *call.gradients(tangents)
        with torch.no_grad(), _torch.no_autocast():
            laid_out = map(_in_order, tangents, graphs.orders.values(), ctx.likes)
            inputs = [*ctx.numbers, *saved[:first_draw], *laid_out]
            found = graphs.backward(inputs, missing_among(tangents))
        if torch.is_grad_enabled():
            found = call.with_history(found, tangents)
        return None, None, *found


def _in_order(grad: Tensor | None, order: list[int], like: tuple[Any, ...]) -> Tensor:
    if grad is not None and (grad.layout != torch.strided or grad.permute(order).is_contiguous()):
        return grad
    shape, dtype, device = like
    dense = torch.empty_permuted(shape, order, dtype=dtype, device=device)
    return dense if grad is None else dense.copy_(grad)
