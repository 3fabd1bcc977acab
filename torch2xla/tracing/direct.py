"""Calls AOTAutograd's graphs without its run-time wrappers, which most graphs do not need.

Such graphs can be cached by themselves, and their backward can tell that a result went unused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import aot
from torch2xla.graph.facts import Role, facts
from torch2xla.graph.ops import inputs_with, outputs, placeholders
from torch2xla.graph.spec import TensorSpec, spec_of

# Takes a captured graph's inputs as one list, which it may empty.
Run = Callable[[list[Any]], Any]
Build = Callable[[fx.Graph], Run]

_ONLY_ONCE = b"A compiled graph does not support double backward."


@dataclass(frozen=True)
class Traced:
    # The forward graph, and any backward one. That takes saved numbers, saved tensors, tangents.
    graphs: list[fx.Graph]
    # For each output that needs a gradient, the strides that its tangent was traced with.
    tangents: dict[int, list[int]]

    def is_consistent(self, input_count: int) -> bool:
        """Whether the graphs take and give nothing but what `as_callable` passes."""
        forward, backward = self.graphs[0], self.graphs[-1]
        if len(placeholders(forward)) != input_count or forward is backward:
            return len(placeholders(forward)) == input_count
        saved = outputs(forward)[facts(forward.output_node()).first_saved :]
        saved.sort(key=lambda node: isinstance(spec_of(node), TensorSpec))
        taken = placeholders(backward)
        return (
            len(taken) == len(saved) + len(self.tangents)
            and all(a.name == b.name for a, b in zip(saved, taken, strict=False))
            and len(outputs(backward)) == input_count
            and not inputs_with(backward, Role.STATE)
        )


def as_callable(traced: Traced, runs: Sequence[Run], examples: Sequence[Any]) -> Callable[..., Any]:
    call, forward = _caller(traced, runs, examples), traced.graphs[0]
    specs = [
        spec_of(n) if isinstance(n, fx.Node) else None
        for n in outputs(forward)[: facts(forward.output_node()).first_saved]
    ]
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


def _caller(traced: Traced, runs: Sequence[Run], examples: Sequence[Any]) -> Callable[..., Any]:
    if len(runs) > 1:
        return _Differentiable(traced, *runs)
    [run] = runs
    is_tracked = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in examples)
    if not is_tracked and not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return lambda *args: run(list(args))

    def untracked(*args: Any) -> Any:
        with torch.no_grad(), _torch.no_autocast():
            return run(list(args))

    return untracked


class _Differentiable:
    def __init__(self, traced: Traced, forward: Run, backward: Run) -> None:
        self.forward, self.backward = forward, backward
        self.result_count = facts(traced.graphs[0].output_node()).first_saved
        self.orders = {
            i: sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
            for i, strides in traced.tangents.items()
        }
        self.sources = _tangents_behind(traced.graphs[1], len(traced.tangents))

    def __call__(self, *args: Any) -> Any:
        # Autograd would otherwise go on into the history of an input that gets no gradient.
        pairs = zip(args, self.sources, strict=True)
        inputs = (x.detach() if s is None and getattr(x, "grad_fn", None) else x for x, s in pairs)
        return CompiledFunction.apply(self, *inputs)


def _tangents_behind(backward: fx.Graph, count: int) -> list[int | None]:
    """For each gradient, a bit for each tangent that it is computed from."""
    inputs = placeholders(backward)
    bits = {node: 1 << i for i, node in enumerate(inputs[len(inputs) - count :])}
    for node in backward.nodes:
        bits.setdefault(node, reduce(or_, map(bits.__getitem__, node.all_input_nodes), 0))
    return list(map(bits.get, outputs(backward)))


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Differentiable, *args: Any) -> tuple[Any, ...]:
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
        ctx.graphs, ctx.numbers = graphs, [v for v in saved if not isinstance(v, Tensor)]
        ctx.likes = [(results[i].shape, results[i].dtype, results[i].device) for i in graphs.orders]
        ctx.save_for_backward(*(v for v in saved if isinstance(v, Tensor)))
        others = (v for i, v in enumerate(results) if i not in graphs.orders)
        ctx.mark_non_differentiable(*(v for v in others if isinstance(v, Tensor)))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        graphs, tangents, present = ctx.graphs, [], 0
        with torch.no_grad(), _torch.no_autocast():
            for bit, (i, order) in enumerate(graphs.orders.items()):
                shape, dtype, device = ctx.likes[bit]
                present |= (grads[i] is not None) << bit
                grad = (
                    torch.zeros(shape, dtype=dtype, device=device) if grads[i] is None else grads[i]
                )
                tangents.append(_in_order(grad, order))
            found = graphs.backward([*ctx.numbers, *ctx.saved_tensors, *tangents])
        # As in eager, what leads only to unused results gets no gradient, rather than zeros.
        pairs = zip(found, graphs.sources, strict=True)
        found = [None if bits and not bits & present else grad for grad, bits in pairs]
        return None, *(map(_only_once, found) if torch.is_grad_enabled() else found)


def _in_order(grad: Tensor, order: list[int]) -> Tensor:
    if grad.layout != torch.strided or grad.permute(order).is_contiguous():
        return grad
    return torch.empty_permuted(grad.shape, order, dtype=grad.dtype, device=grad.device).copy_(grad)


def _only_once(grad: Tensor | None) -> Tensor | None:
    """Under create_graph=True, a gradient with no history would pass for a constant."""
    return grad if grad is None else aot.DelayedError(_ONLY_ONCE, 1)(grad.detach().requires_grad_())
