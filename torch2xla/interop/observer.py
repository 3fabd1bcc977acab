"""Watches a model's torch calls while it is traced."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from torch2xla._compat._torch import autograd, exporting, is_view, pytree
from torch2xla.capture.whole_ops import REPLACEMENTS
from torch2xla.interop.writes import refuse

_TRACED_FRAMES = 14
_WRITES = re.compile(r"(?!requires_grad)[a-z].*_|__set(item)?__|__i(?!n[dtv]|ter)[a-z]+__")
# These read a tensor's shape and dtype, so no gradient could pass through them.
_IGNORES_VALUES = ("new_", "_like", "__get__", "detach")


class WholeOps(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            func = REPLACEMENTS.get(func, func)
        return func(*args, **kwargs or {})


class Observer(WholeOps):
    """Gives each new node its module path and source line, and notes what steers gradients."""

    def __init__(self, modules: Mapping[str, nn.Module], replacements: Mapping[int, Tensor]):
        super().__init__()
        self.graph: fx.Graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        # True once the forward ops alone no longer determine the gradients: after a tensor hook,
        # or work with gradients off, which is how a torch.autograd.Function's forward runs too.
        self.steers_gradients = False
        self._paths = {id(module): path for path, module in modules.items()}
        self._replacements = replacements
        self._foreign_views: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # torch.cond has Dynamo trace its branches
            return func(*args, **kwargs or {})
        # A closure or a plain list may hold a parameter too.
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda t: self._replacements.get(id(t), t), (args, kwargs or {})
        )
        last = next(iter(reversed(self.graph.nodes)))
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        is_foreign = exporting.is_foreign(first) or id(first) in self._foreign_views
        if (is_foreign and _WRITES.fullmatch(name)) or exporting.is_foreign(kwargs.get("out")):
            refuse("a tensor that is neither its buffer nor its argument")
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            if args[0].shape != args[1].shape or args[0].dtype != args[1].dtype:
                refuse("the shape or dtype of a tensor's .data")
            func, args = Tensor.copy_, (args[0].data, args[1].detach())
        result = super().__torch_function__(func, types, args, kwargs)
        if is_foreign and isinstance(result, Tensor) and self._ends_in_view():
            self._foreign_views[id(result)] = result
        if func is Tensor.register_hook:
            self.steers_gradients = True
        if last.next.op != "root":
            self._label_after(last)
            if not torch.is_grad_enabled() and _reads_tracked_values(func, args, kwargs):
                self.steers_gradients = True
        return result

    def _ends_in_view(self) -> bool:
        return is_view(next(iter(reversed(self.graph.nodes))).target)

    def _label_after(self, node: fx.Node) -> None:
        frames = list(traceback.walk_stack(inspect.currentframe()))
        stack = "".join(traceback.StackSummary.extract(reversed(frames[:_TRACED_FRAMES])).format())
        owners = (id(f.f_locals.get("self")) for f, _ in frames if f.f_code.co_name == "forward")
        path = next((self._paths[owner] for owner in owners if owner in self._paths), "")
        while (node := node.next).op != "root":
            node.meta.update(stack_trace=stack, nn_module_stack={path: (path, None)})


def _reads_tracked_values(func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    if any(part in getattr(func, "__name__", "") for part in _IGNORES_VALUES):
        return False
    return any(getattr(leaf, "requires_grad", False) for leaf in pytree.tree_leaves((args, kwargs)))


def has_custom_backward(outputs: list[Tensor]) -> bool:
    """Whether a gradient formula of the user's, or a backward hook, leads to these tensors."""
    left_to_jax = exporting.backward_names_left_to_jax()
    return any(
        isinstance(node, BackwardCFunction) and not node.name().startswith(left_to_jax)  # type: ignore[attr-defined]
        for node in autograd.nodes_behind(outputs)
    )
