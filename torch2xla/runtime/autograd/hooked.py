"""Gives a graph that keeps AOTAutograd's own wrappers the derivatives that other graphs have.

Hooks on its autograd node see which tangents are missing, and can replace its gradients.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2xla._compat._torch import autograd
from torch2xla.runtime.autograd.backward import Backward, missing_among
from torch2xla.runtime.autograd.replay import Call, Gradients, Replay, are_plain
from torch2xla.runtime.compiled_graph import Run


class Handover(threading.local):
    """What has to pass between the graphs and our hooks, with AOTAutograd's code in between."""

    draws: Sequence[Tensor | None] = ()
    missing: frozenset[int] = frozenset()

    def forward(self, run: Run, draw_count: int, inputs: list[Any]) -> Any:
        values = run(inputs)
        if not draw_count:
            return values
        self.draws = values[-draw_count:]
        return values[:-draw_count]

    def backward(self, run: Backward, inputs: list[Any]) -> Any:
        missing, self.missing = self.missing, frozenset()
        return run(inputs, missing)


def hooked(
    wrapped: Callable[..., Any], replay: Replay, written: dict[int, bool], handover: Handover
) -> Callable[..., Any]:
    layout = None

    def run(*args: Any) -> Any:
        nonlocal layout
        call, first = Call(replay, args, written), autograd.next_node_number()
        results = wrapped(*args)
        call.draws, handover.draws = handover.draws, ()
        if node := autograd.compiled_node([*(args[i] for i in written), *results], first):
            layout = layout or autograd.NodeLayout(node, args)
            hooks = _Hooks(call, layout, handover)
            node.register_prehook(hooks.before)
            node.register_hook(hooks.after)
        return results

    return run


class _Hooks:
    def __init__(self, call: Call, layout: autograd.NodeLayout, handover: Handover) -> None:
        self._call: Any = call
        self._layout, self._handover = layout, handover
        self._tangents: Gradients = []
        self._is_in_torch = False
        call.differentiated = None if layout.merges_inputs else layout.differentiated

    @torch.compiler.disable
    def before(self, grads: Sequence[Any]) -> tuple[Any, ...]:
        self._tangents = tangents = [grads[i] for i in self._layout.tangents]
        missing, is_plain = missing_among(tangents), are_plain(tangents)
        # If so, `after` replaces what the graph finds.
        self._is_in_torch = not is_plain or bool(missing and self._layout.has_subclasses)
        self._handover.missing = frozenset() if self._is_in_torch else missing
        return tuple(grad.detach() if is_plain and grad is not None else None for grad in grads)

    @torch.compiler.disable
    def after(self, found: Sequence[Any], _: Any) -> tuple[Any, ...] | None:
        call, layout, tangents, self._tangents = self._call, self._layout, self._tangents, []
        if layout.saves_tensors and not autograd.keeps_graph():
            self._call = None
        if not (self._is_in_torch or torch.is_grad_enabled()):
            return None
        by_input = dict(zip(layout.inputs, found, strict=True))
        if self._is_in_torch:
            own = call.gradients(tangents)
        else:
            own = call.with_history(list(map(by_input.get, range(len(call.inputs)))), tangents)
        return tuple(None if grad is None else own[i] for i, grad in by_input.items())
