"""Turns Dynamo's graph of a loss function into one graph with its backward pass."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from torch2xla._compat._torch import aot, dynamo, pytree, training
from torch2xla.capture.blocks import example, nested_nodes
from torch2xla.capture.dynamo_graphs import compile_dynamo_graph
from torch2xla.capture.functional import Seeds, trace_joint
from torch2xla.capture.linking import Linked
from torch2xla.capture.mending import mend, mend_tensorified
from torch2xla.capture.recomputing import recompute_checkpointed
from torch2xla.capture.rerunning import prepare_regions
from torch2xla.capture.stamping import stamp_out, with_blocks_traced_once
from torch2xla.capture.whole_ops import keep_ops_whole
from torch2xla.compiler.cache.outlines import WholeOutline
from torch2xla.compiler.cache.traces import UNCOVERED, TraceCache
from torch2xla.compiler.targets.forks import refuse_in_forked_child
from torch2xla.errors import Error, UnsupportedError, explain, summary, user_line
from torch2xla.graph.capture import stack_trace
from torch2xla.graph.ops import outputs
from torch2xla.options import Contract, Options
from torch2xla.training.errors import CannotFuse
from torch2xla.training.loss import LossGraph, check_loss, handing_over, mark_loss

_EMBEDDINGS = (nn.functional.embedding, nn.functional.embedding_bag)


def compile_piece(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> Linked:
    """The ordinary backend, which leaves the backward pass to autograd."""
    _refuse_float16_autocast(nested_nodes(module))
    return compile_dynamo_graph(module, examples, options, Contract(always_compiles=True))


def compile_whole(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> Linked:
    nodes = nested_nodes(module)
    _refuse_float16_autocast(nodes)
    for value in examples:
        if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
            raise CannotFuse(f"it reads a {type(value).__name__}, which is a tensor subclass")
    if any(_argument(node, "sparse") for node in nodes if node.target in _EMBEDDINGS):
        raise CannotFuse("an embedding has sparse gradients")
    inner = [node for node in nodes if node.target is torch.autograd.grad]
    is_second_order = any(_argument(node, "create_graph") for node in inner)
    # Dynamo traces such a backward with gradients off, so its own derivative would be zero.
    if aot.function_inlined_under_grad(module) or (
        is_second_order and any(map(training.is_function_call, nodes))
    ):
        raise CannotFuse("it differentiates the backward of an autograd.Function")
    if dynamo.lost_rounding() is not None:
        raise CannotFuse("Dynamo ignores the digits of its round()")
    examples = mend(module, examples, options.strict)
    marks = module.graph.find_nodes(op="call_function", target=mark_loss)
    check_loss(marks[0].meta["example_value"] if marks else None)
    keep_ops_whole(module, options)
    prepare_regions(module, rerun_all=bool(inner))
    fake_mode, fakes = training.backend_fakes(examples)
    cache = TraceCache(options, module, examples, "loss")
    if (graph := cache.load()) is None:
        position = outputs(module.graph).index(marks[0])
        trace = partial(_differentiate, module, position, fake_mode)
        try:
            graph = with_blocks_traced_once(module, trace, fakes)
        except (Error, *aot.FOR_DYNAMO):
            raise
        except Exception as error:
            raise CannotFuse(f"torch could not trace it ({summary(error)})") from error
        cache.store(graph)
    relink = partial(handing_over, graph)
    return Linked(relink(), relink if cache.digest else UNCOVERED, cache.digest)


def _differentiate(
    module: fx.GraphModule, loss_position: int, fake_mode: Any, fakes: Sequence[Any]
) -> LossGraph:
    refuse_in_forked_child("trace a training step")  # autograd's threads are gone too

    def forward(*inputs: Any) -> tuple[Sequence[Any], Seeds]:
        with fx.traceback.preserve_node_meta():
            results = PropagateUnbackedSymInts(module).run(*inputs)
        return results, [(results[loss_position], None)]

    with training.with_constants(fake_mode), torch.enable_grad():
        joint = trace_joint(forward, fakes)
        stamp_out(joint.module)
        joint.module.graph.eliminate_dead_code()
        training.floats_to_tensors(joint.module, fake_mode)
        mend_tensorified(joint.module)
        recompute_checkpointed(joint.module, len(joint.differentiated))
        return LossGraph(WholeOutline(joint.captured()), tuple(joint.differentiated))


def _argument(node: fx.Node, name: str) -> Any:
    signature = inspect.signature(node.target)  # type: ignore[arg-type]
    return signature.bind(*node.args, **node.kwargs).arguments.get(name)


def _refuse_float16_autocast(nodes: Sequence[fx.Node]) -> None:
    """Dynamo guards on the autocast around a graph, so no later call can escape this."""
    is_inside = any(map(training.enters_float16_autocast, nodes))
    for node in nodes:
        for value in pytree.tree_leaves(example(node)) if node.op != "placeholder" else ():
            if isinstance(value, Tensor) and value.requires_grad and value.dtype == torch.float16:
                device = value.device.type
                is_on = torch.is_autocast_enabled(device)
                if is_inside or (is_on and torch.get_autocast_dtype(device) == torch.float16):
                    cause = (
                        "train_step cannot train under float16 autocast: "
                        "it does not scale the loss, so small gradients would become zero."
                    )
                    remedy = "Use bfloat16, or a GradScaler in a loop around torch2xla.wrap(model)."
                    raise UnsupportedError(explain(cause, user_line(stack_trace(node)), remedy))
