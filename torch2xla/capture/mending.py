"""Mends a Dynamo graph where torch recorded, or would trace, something other than eager does."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor, fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import aot, dynamo, pytree
from torch2xla.capture.blocks import example
from torch2xla.errors import user_line
from torch2xla.graph.capture import stack_trace
from torch2xla.graph.ops import ancestors
from torch2xla.runtime import fallback

aten, prims = torch.ops.aten, torch.ops.prims

_COMPARISONS = {getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")}
# These raise for some values of an integer operand.
_CHECKED = {
    *("getitem", "embedding", "embedding_bag", "gather", "index_select", "take", "take_along_dim"),
    *("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill"),
    *("index_put", "nll_loss", "cross_entropy", "floordiv", "floor_divide", "mod", "remainder"),
    "fmod",
}
_CUT_ANY_INT = ("as_tensor", "asarray", *["new_tensor"] * _torch.IS_BEFORE_2_14)


def mend(module: fx.GraphModule, inputs: Sequence[Any], strict: bool) -> list[Any]:
    """Inside a Dynamo backend. Edits the graph, and gives the example inputs that it now takes."""
    if (node := dynamo.lost_rounding()) is not None:
        cause = "Dynamo ignores the digits in round(n, digits) of an int that changes."
        line, remedy = user_line(stack_trace(node)), "For XLA, round with // and *."
        reason = fallback.Reason(cause, remedy, "This function runs in PyTorch.", line)
        fallback.announce(reason, strict)
        raise aot.SkipFrame(cause)
    dynamo.guard_requires_grad(module)
    _treat_as_numbers(drawn := dynamo.random_inputs(module))
    _keep_errors(module.graph)
    for part in _torch.graph_modules(module):
        for node in list(part.graph.nodes):
            _pass_whole_numbers(node)
        part.recompile()
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return [_as_passed(value) if node in drawn else value for node, value in pairs]


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op.startswith("call") else ""


def _call_before(user: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_function(function, args)
    node.meta = {
        key: user.meta[key] for key in ("stack_trace", "nn_module_stack") & user.meta.keys()
    }
    return node


def _as_passed(number: Tensor) -> Tensor:
    """Dynamo traces a float from `random` as a float32 tensor, and then passes a float64 one."""
    return number.double() if number.is_floating_point() else number


def _treat_as_numbers(drawn: list[fx.Node]) -> None:
    """Makes the tensors that stand for numbers from `random` promote as those numbers would."""
    numbers = set(drawn)
    for node in list(drawn[0].graph.nodes) if drawn else ():
        given = [x for x in node.all_input_nodes if x in numbers]
        others = [x for x in node.all_input_nodes if isinstance(example(x), Tensor)]
        others = [x for x in others if x not in numbers]
        if not given or not isinstance(example(node), Tensor):
            continue
        is_python = getattr(node.target, "__module__", None) in ("_operator", "builtins", "math")
        if is_python and not others:
            numbers.add(node)
        for number in given:
            if node in numbers:
                dtype = torch.float64 if example(node).is_floating_point() else None
            elif others:
                dtype = _operand_dtype(example(number), list(map(example, others)))
            else:
                dtype = node.kwargs.get("dtype") or example(number).dtype  # type: ignore[assignment]
            if dtype is not None:
                cast = _call_before(node, Tensor.to, number, dtype)
                cast.meta["example_value"] = example(number).to(dtype)
                node.replace_input_with(number, cast)


def _operand_dtype(number: Tensor, others: list[Tensor]) -> torch.dtype | None:
    """None if the number would decide no result's dtype as it is."""
    floats = [x for x in others if x.is_floating_point() or x.is_complex()]
    if number.is_floating_point() and not floats:
        return torch.get_default_dtype()
    rivals = floats or [x for x in others if x.dtype != torch.bool]
    if not rivals or any(x.ndim for x in rivals) or (floats and not number.is_floating_point()):
        return None
    return reduce(torch.promote_types, (x.dtype for x in rivals))


def _pass_whole_numbers(node: fx.Node) -> None:
    """torch's constructors cut a symbolic int to 32 bits, after guarding on its value."""

    def whole(x: fx.Node) -> fx.Node:
        return _call_before(node, _guarded, x) if isinstance(example(x), SymInt) else x

    if (name := _name(node)) in _CUT_ANY_INT:
        node.args = fx.node.map_arg(node.args, whole)
    elif name.endswith("Tensor") or name == "new":  # whose bare ints are sizes
        node.args = tuple(
            x if isinstance(x, fx.Node) else fx.node.map_arg(x, whole) for x in node.args
        )
    elif name.startswith(("add", "sub")) and "alpha" in node.kwargs:
        # torch 2.11 drops `alpha` when it turns a changing float into a tensor.
        other = node.args[1] if len(node.args) == 2 else None
        if isinstance(other, fx.Node) and isinstance(example(other), SymFloat):
            node.update_arg(1, _call_before(node, operator.mul, other, node.kwargs["alpha"]))
            node.update_kwarg("alpha", 1)


def _guarded(number: SymInt) -> int:
    return int(number)


def _keep_errors(graph: fx.Graph) -> None:
    """AOTAutograd removes an op whose result is never used, and would remove its error too."""
    if _torch.IS_BEFORE_2_14 and "tag_activation_checkpoint" in map(_name, graph.nodes):
        return  # its partitioner refuses such a graph if it has an assertion
    writes = (n for n in graph.nodes if _name(n).endswith(("_", "setitem")))
    used = ancestors([graph.output_node(), *writes])
    for node in list(graph.nodes):
        if _name(node) == "_assert_async" and len(node.args) + len(node.kwargs) == 1:
            # Only the overload with a message counts as a side effect.
            node.args = (*node.args, "Expected Tensor with single nonzero value, but got zero")
        if (
            _name(node) == "one_hot"
            and _torch.IS_BEFORE_2_14
            and aot.is_plain_tensor(example(node))
        ):
            _call_before(node.next, _check_classes, node).meta["stack_trace"] = stack_trace(node)
        if node in used or _name(node) not in _CHECKED or not aot.is_plain_tensor(example(node)):
            continue
        values = pytree.tree_leaves(fx.node.map_arg((node.args, node.kwargs), example))
        # The first operand of these is only read from.
        values = values[_name(node) != "embedding" :]
        if any(isinstance(x, Tensor) and x.dtype in (torch.int64, torch.int32) for x in values):
            _call_before(node.next, _depend_on, node).meta["stack_trace"] = stack_trace(node)


def _check_classes(rows: Tensor) -> None:
    """torch 2.11 traces a class that is out of range as a row of zeros."""
    _torch.assert_on_device(rows.any(-1).all(), "one_hot: a class is out of range")


def _depend_on(x: Tensor) -> None:
    """An assertion that always holds. XLA drops it, and the work that only it needs."""
    _torch.assert_on_device(x.detach().any() | True, "")


def mend_tensorified(module: fx.GraphModule) -> None:
    """Mends the ops by which torch has turned changing Python numbers into tensors.

    They compute with ints in float32, and compare a float32 or integer tensor in float64.
    """
    retyped: set[fx.Node] = set()
    for node in filter(aot.is_tensorified, list(module.graph.nodes)):
        args: Any = fx.node.map_arg(node.args, lambda x: x.meta.get("val"))
        if node.target is aten.scalar_tensor.default and isinstance(args[0], SymInt):
            node.update_kwarg("dtype", torch.int64)
        elif node.target in _COMPARISONS and args[1].dtype == torch.float64:
            dtype = torch.result_type(args[0], 1.0)
            cast = _call_before(node, prims.convert_element_type.default, node.args[1], dtype)
            cast.meta["val"] = args[1].to(dtype)
            node.update_arg(1, cast)
            continue
        elif retyped.isdisjoint(node.all_input_nodes):
            continue
        retyped.add(node)
        with node.meta["val"].fake_mode:
            node.meta["val"] = node.target(*args, **node.kwargs)
