"""The private names of AOTAutograd, and of the guards that its tracing adds."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch._functorch import config
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext, active_fake_mode
from torch._inductor import config as inductor_config

__all__ = ["active_fake_mode", "default_partition"]

# Dynamo answers these by starting again, or by breaking the graph.
FOR_DYNAMO = (exc.TorchDynamoException, *exc.exceptions_allowed_to_be_fallback)

_TRACED_KERNEL = re.compile(r"aten/.*/.*(Autograd|Autocast)")
_VIEWS_IN_PLACE = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"}

RestartAnalysis = exc.RestartAnalysis
SkipFrame = exc.SkipFrame


def trace(module: fx.GraphModule, inputs: Sequence[Any], **compilers: Any) -> Callable[..., Any]:
    """Hands both graphs to their compilers now."""
    # Eager's backward runs outside autocast, each step in the dtype of its forward.
    chosen = config.backward_pass_autocast
    autocast = "off" if chosen == "same_as_forward" else chosen
    with (
        config.patch(force_non_lazy_backward_lowering=True, backward_pass_autocast=autocast),
        # The joint graph then keeps its unused random ops, so the others' order is known.
        inductor_config.patch(fallback_random=torch.is_grad_enabled()),
        # Replaying the views of a value that `t_` has turned would turn it once more.
        views_by_strides() if any(map(_is_view_in_place, module.graph.nodes)) else nullcontext(),
    ):
        return aot_autograd(**compilers, keep_inference_input_mutations=True)(module, inputs)


def _is_view_in_place(node: fx.Node) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0] in _VIEWS_IN_PLACE


def settings() -> list[Any]:
    """AOTAutograd's own, such as `backward_pass_autocast`, and the others that a trace reads."""
    own = sorted(config.get_config_copy().items())
    return [
        [(name, value) for name, value in own if not callable(value)],
        torch._C._get_sdp_priority_order(),
    ]


def has_users_kernels() -> bool:
    """Whether torch.library has redefined an aten op at a dispatch key that tracing runs."""
    return any(map(_TRACED_KERNEL.match, list(torch.library._impls)))


def views_by_strides() -> Any:
    """For a trace that may merge inputs, or else a view of one is replayed on their base."""
    return config.patch(view_replay_for_aliased_outputs=False)


def is_tensorified(node: fx.Node) -> bool:
    """Whether torch added this op after tracing, to keep a changing Python number in a tensor."""
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return (
        is_op and isinstance(node.meta.get("val"), torch.Tensor) and "tensor_meta" not in node.meta
    )


def is_plain_tensor(value: Any) -> bool:
    """False inside a torch.func transform."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    return isinstance(value, torch.Tensor) and not is_wrapped(value)


def keep_source(node: fx.Node, copy: fx.Node) -> None:
    """AOTAutograd guards an input's aliasing by the expression through which Dynamo reached it."""
    if hasattr(node, "_dynamo_source"):
        copy._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]


def switches_grad_mode(graph: fx.Graph) -> bool:
    """Whether a Dynamo graph turns gradients on, or may, by leaving inference mode."""
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    enters = torch.autograd.grad_mode._enter_inference_mode
    return any(n.args[0] for n in switches) or any(n.target is enters for n in graph.nodes)


def keep_saved_tensors() -> None:
    """Inside the forward compiler: no backward of ours reuses them, so retain_graph=True works."""
    (TracingContext.get().fw_metadata.bw_donated_idxs or []).clear()  # type: ignore[union-attr]


def differentiable_outputs() -> list[bool] | None:
    """Inside the forward compiler: which outputs need gradients.

    None if AOTAutograd's wrappers would do more at run time than pass values to its graphs.
    """
    meta: Any = TracingContext.get().fw_metadata
    if (
        meta.num_outputs_aliased
        or meta.num_mutated_inp_runtime_indices
        or meta.num_intermediate_bases
        or meta.tokens
        or meta.grad_enabled_mutation is not None
        or meta.indices_of_inputs_that_requires_grad_with_mutations_in_bw
        or meta.num_tensors_saved_with_no_vc_check
        or meta.num_opaque_objects_saved_for_bw
    ):
        return None
    return [output.requires_grad for output in meta.output_info]


def written_inputs(forward: fx.GraphModule) -> dict[str, int]:
    """Inside the forward compiler: for each input that is written, its place in Dynamo's graph."""
    meta: Any = TracingContext.get().fw_metadata
    found, inputs = {}, forward.graph.find_nodes(op="placeholder")
    for node, info in zip(inputs[::-1], meta.input_info[::-1], strict=False):  # tokens come first
        source = node.meta.get("desc")
        while hasattr(source, "base"):  # a tensor inside a subclass
            source = source.base
        if (info.mutates_data or info.mutates_metadata) and hasattr(source, "idx"):
            found[node.name] = source.idx
    return found


def operands_of_pending_grad(module: fx.GraphModule) -> set[fx.Node]:
    """Inside a backend: if the graph breaks at `autograd.grad`, the tensors on their way to it."""
    reason: Any = getattr(module, "compile_subgraph_reason", None)
    found: set[fx.Node] = set()

    def note(variable: Any) -> None:
        if type(variable) is TensorVariable and variable.requires_grad:
            found.add(variable.proxy.node)

    if reason and reason.graph_break and re.search(r"autograd\.grad|`grad`", reason.reason):
        VariableTracker.visit(note, InstructionTranslator.current_tx().stack)
    return found


def function_inlined_under_grad(module: fx.GraphModule) -> str | None:
    """An autograd.Function of a graph that has torch.func.grad or vjp, where Dynamo can miss it."""
    if not module.graph.find_nodes(op="call_function", target=torch._C._functorch._wrap_for_grad):
        return None
    traced, kinds = set(TracingContext.get_traced_code() or ()), [torch.autograd.Function]
    for kind in kinds:
        if getattr(kind.forward, "__code__", None) in traced:
            return kind.__name__
        kinds += kind.__subclasses__()
    return None


# Has a later graph, after a graph break, take these dimensions for symbolic from its first call.
pass_on_dynamic_dims = getattr(
    runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None
) or (
    runtime_wrappers.maybe_mark_dynamic_helper  # type: ignore[attr-defined]
)


def traced_strides(placeholder: fx.Node) -> list[int]:
    """At the sizes that were traced. A stride that depends on data counts as 1."""
    strides = placeholder.meta["val"].stride()
    return [s if isinstance(s, int) else s.node.hint or 1 for s in strides]


def _sizes(inputs: Sequence[Any]) -> list[Any]:
    return [x for x in inputs if isinstance(x, torch.SymInt) and x.node.hint is not None]


def size_guards(inputs: Sequence[Any]) -> str | None:
    """All that tracing has assumed so far of a Dynamo graph's symbolic sizes."""
    if not (sizes := _sizes(inputs)):
        return None
    shapes = sizes[0].node.shape_env
    return shapes.produce_guards_expression(sizes, guards=shapes.get_pruned_guards(sizes))


def adopt_guards(guards: str | None, inputs: Sequence[Any]) -> bool:
    """Whether the guards hold for this call. If so, Dynamo checks them on each later one."""
    if guards is None:
        return True
    sizes = _sizes(inputs)
    holds = sizes[0].node.shape_env.evaluate_guards_expression
    return holds(guards, [size.node.hint for size in sizes]) and bool(holds(guards, sizes))
