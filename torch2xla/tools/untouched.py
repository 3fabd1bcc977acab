"""Runs a call for real, and leaves no trace of it in the model or the arguments."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch2xla._compat._torch import pytree
from torch2xla.interop.snapshot import Snapshot
from torch2xla.interop.trees import is_cache
from torch2xla.runtime.verification.comparison import same_random_state
from torch2xla.runtime.weights import fetch_all


def modules_behind(target: Callable[..., Any], arguments: Any) -> list[nn.Module]:
    """The modules that a call can be seen to reach."""
    found = [target, getattr(target, "__self__", None), *pytree.tree_leaves(arguments)]
    if isinstance(target, partial):
        return modules_behind(target.func, (target.args, target.keywords, arguments))
    if inspect.isfunction(target):
        variables = inspect.getclosurevars(target)
        found += [*variables.nonlocals.values(), *variables.globals.values()]
    return list({id(m): m for m in found if isinstance(m, nn.Module)}.values())


def copied_arguments(arguments: Any) -> Any:
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            clone = value.detach().requires_grad_(value.requires_grad).clone()
            return copies.setdefault(id(value), clone)
        return copy.deepcopy(value) if is_cache(value) else value

    return pytree.tree_map(copied, arguments)


class Undo:
    """Modules work on copies of their buffers. Other tensors that a graph writes are put back."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}

    def save(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._saved:
                self._saved[id(tensor)] = (tensor, tensor.detach().clone())

    @contextmanager
    def around(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        parameters = [p for module in modules for p in module.parameters() if p.is_leaf]
        fetch_all()
        gradients = [p.grad for p in parameters]
        with ExitStack() as stack:
            stack.enter_context(same_random_state())
            for snapshot in map(Snapshot, modules):
                stack.enter_context(snapshot.installed(snapshot.modes))
                snapshot.substitute({id(b): b.detach().clone() for b in snapshot.model.buffers()})
            try:
                for parameter in parameters:
                    parameter.grad = None
                yield
            finally:
                fetch_all()
                for tensor, before in reversed(self._saved.values()):
                    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                        tensor.copy_(before)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.grad = gradient
