"""The private names of autograd's engine, and of the node that AOTAutograd's wrappers make."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.autograd_function import autograd_function_apply
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from torch2xla._compat._torch import HigherOrderOperator, graph_modules, is_fixed_op

__all__ = ["enable_python_dispatcher"]

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
next_node_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]

_ONCE = re.compile(r'autograd.function\.py", line \d+, in wrapper')
_WITH_TANGENT = (
    OutputType.non_alias,
    OutputType.unsafe_view_alias,
    OutputType.custom_function_view,
)


def versions(values: Sequence[Any]) -> list[int]:
    return [x._version if isinstance(x, Tensor) and not x.is_inference() else 0 for x in values]


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_batched(grad: Tensor | None) -> bool:
    """By `is_grads_batched` or `vectorize`, which use a vmap older than torch.func's."""
    return grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad)


@contextmanager
def outside_transforms() -> Iterator[None]:
    old_vmap = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
    with temporarily_clear_interpreter_stack(), torch._C._ExcludeDispatchKeyGuard(old_vmap):
        yield


def make_eager(module: fx.GraphModule) -> None:
    """Edits a Dynamo graph that has been traced, so that running it does what eager does."""
    for part in graph_modules(module):
        calls = part.graph.find_nodes
        # Dynamo traces a function's backward under no_grad, which drops its second derivative.
        for node in calls(op="call_function", target=autograd_function_apply):
            backward: Any = part.get_submodule(node.args[1].target).graph
            switches = backward.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
            for switch in {*switches[:1], *switches[-1:]}:
                backward.erase_node(switch)
            if any(_ONCE.search(n.meta.get("stack_trace") or "") for n in backward.nodes):
                with backward.inserting_before(end := backward.output_node()):
                    end.args = (backward.call_function(_only_once, end.args),)
        # Outside a trace, this op would draw new random numbers as it recomputes.
        for node in calls(
            op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint
        ):
            node.target, node.kwargs = _call, {}
            part.recompile()


def _only_once(grads: Sequence[Any]) -> list[Any]:
    """What `once_differentiable` does under create_graph=True, and Dynamo leaves out."""
    message = b"trying to differentiate twice a function that was marked with @once_differentiable"
    refuse = torch._C._functions.DelayedError  # type: ignore[attr-defined]
    is_wrapped = torch.is_grad_enabled()
    return [refuse(message, 1)(x) if is_wrapped and x is not None else x for x in grads]


def _call(body: Any, *args: Any) -> Any:
    return body(*args)


def shows_its_draws(target: Any) -> bool:
    """False for control flow, and for a custom op: a trace does not list the ops inside them."""
    if isinstance(target, HigherOrderOperator):
        return target is autograd_function_apply
    return is_fixed_op(target) and not isinstance(target, torch.library.CustomOpDef)


def nodes_behind(tensors: Sequence[Tensor]) -> Iterator[Any]:
    """Each node that a backward pass from these tensors could run."""
    seen, pending = {None}, list[Any](tensor.grad_fn for tensor in tensors)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def compiled_node(values: Sequence[Any], first: int) -> Any:
    """The node of AOTAutograd's behind these values, among those numbered from `first` on."""
    tensors = [x for x in values if isinstance(x, Tensor) and x.requires_grad]
    for tensor in (*(x._base for x in tensors if x._base is not None), *tensors):
        pending = [tensor.grad_fn]
        while pending:
            node: Any = pending.pop()
            if node is not None and node._sequence_nr() >= first:
                if hasattr(getattr(node, "_forward_cls", None), "_aot_id"):
                    return node
                pending += [earlier for earlier, _ in node.next_functions]
    return None


class NodeLayout:
    """How such a node's inputs and outputs relate to those of Dynamo's graph."""

    def __init__(self, node: Any, args: Sequence[Any]) -> None:
        self._meta = meta = node._forward_cls.metadata
        self.saves_tensors = bool(node._raw_saved_tensors)
        self.merges_inputs = len(meta.input_info) != len(args)
        # The position among the graph's inputs of each gradient.
        tensors = [i for i, x in enumerate(args) if isinstance(x, Tensor)]
        self.inputs = tensors[: len(node.next_functions)]
        written = (meta.input_info[i] for i in meta.mutated_inp_runtime_indices)
        has_tangent = [
            *(info.mutates_data and info.requires_grad for info in written),
            *(x.output_type in _WITH_TANGENT and _is_differentiable(x) for x in meta.output_info),
            *[True] * meta.num_intermediate_bases,
        ]
        # The position among the node's outputs of each tangent.
        self.tangents = [i for i, has in enumerate(has_tangent) if has]
        self.has_subclasses = any(
            hasattr(x, "original_subclass_type") for x in meta.subclass_tangent_meta
        ) or any(hasattr(args[i], "__tensor_flatten__") and args[i].requires_grad for i in tensors)

    def differentiated(self, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        kept = OutputType.alias_of_intermediate_save_as_output
        pairs = zip(results, self._meta.output_info, strict=True)
        bases = [result._base for result, info in pairs if info.output_type is kept]
        values = [*(args[i] for i in self._meta.mutated_inp_runtime_indices), *results, *bases]
        return [values[i] for i in self.tangents]


def _is_differentiable(output: Any) -> bool:
    return getattr(output, "requires_grad_for_backward", output.requires_grad)
