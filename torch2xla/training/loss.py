"""Traces the user's loss function, with its backward pass.

Dynamo traces the Python, so whatever the function reads is guarded and its side effects are
replayed. In place of running the graph that Dynamo found, the backend hands it to the step.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.overrides import TorchFunctionMode

from torch2xla._compat._torch import aot, dynamo, pytree, training
from torch2xla.capture.blocks import example, nested_nodes
from torch2xla.capture.dynamo.compiler import Entry
from torch2xla.capture.dynamo.frames import Backend
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.capture.dynamo_graphs import compile_dynamo_graph
from torch2xla.capture.functional import Seeds, trace_joint
from torch2xla.capture.linked import Linked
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

_EMBEDDINGS = (nn.functional.embedding, nn.functional.embedding_bag)


class BadLoss(Error, ValueError):
    """The loss function's result cannot be trained on."""


@dataclass(frozen=True, eq=False)
class LossGraph:
    # Its results are the outputs of Dynamo's graph, then a gradient for each of `differentiated`.
    outline: WholeOutline
    # The positions of the inputs that the loss depends on.
    differentiated: tuple[int, ...]


Runner = Callable[[LossGraph, Sequence[Any]], Sequence[Any]]

# Dynamo's cache outlives a step, and so must not refer to one: it would keep the model alive.
current_runner: ContextVar[Runner] = ContextVar("current_runner")


def whole_loss(settings: Settings, with_autograd: bool) -> Callable[..., Any]:
    """A function of `(loss_fn, model, args, kwargs)` whose one graph goes to `current_runner`.

    The settings must have fullgraph=True. `with_autograd` is for a loss that takes gradients
    itself. It would slow the tracing of any other.
    """
    template = _call_with_autograd if with_autograd else _call_marked
    while_tracing = partial(training.loss_tracing, with_autograd)
    return Entry(template, settings, Backend(_backend, lambda: "loss", while_tracing))


def loss_in_pieces(settings: Settings) -> Callable[..., Any]:
    """The same function on the ordinary backend, which leaves the backward pass to autograd."""

    def backend(module: fx.GraphModule, examples: Any, options: Options) -> Linked:
        _refuse_float16_autocast(nested_nodes(module))
        return compile_dynamo_graph(module, examples, options, Contract(always_compiles=True))

    return Entry(_call, settings, Backend(backend, lambda: "loss in pieces"))


def loss_of(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) and len(result) == 2 else result


def check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        cause = "loss_fn did not return a tensor, or a pair that starts with one."
        remedy = "Return loss or (loss, aux). For a Hugging Face model, that is its output's .loss."
    elif loss.numel() != 1 or not loss.is_floating_point():
        cause = f"The loss is a {loss.dtype}{list(loss.shape)} tensor, not one real number."
        remedy = "Reduce it, with .mean() for one."
    elif not loss.requires_grad:
        cause = "The loss does not depend on any parameter that requires a gradient."
        remedy = "Look for .detach(), torch.no_grad() or requires_grad_(False)."
    else:
        return
    raise BadLoss(explain(cause, user_line(), remedy))


def check_trains_something(params: Sized) -> None:
    if not len(params):
        cause = "The loss does not depend on any of the optimizer's parameters."
        raise BadLoss(explain(cause, user_line(), "Build the optimizer from this model."))


def _call(loss_fn: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    return loss_fn(model, *args, **kwargs)


def _call_marked(loss_fn: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    result = loss_fn(model, *args, **kwargs)
    training.break_if_gradients_were_set()
    loss = loss_of(result)
    if not isinstance(loss, Tensor):
        return result
    return _mark_loss(loss) if loss is result else (_mark_loss(loss), result[1])


def _call_with_autograd(loss_fn: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    with _TracedLeaves():
        return _call_marked(loss_fn, model, args, kwargs)


class _TracedLeaves(TorchFunctionMode):
    """Lets Dynamo trace a tensor's coming to require a gradient, which holds within the step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.requires_grad_:
            is_wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            # A parameter's flag has to outlast the step.
            if is_wanted and not args[0].requires_grad and not isinstance(args[0], nn.Parameter):
                return training.require_grad_in_graph(args[0])
        elif kwargs.get("requires_grad"):
            return training.require_grad_in_graph(func(*args, **{**kwargs, "requires_grad": False}))
        return func(*args, **kwargs)


@torch.compiler.allow_in_graph
def _mark_loss(loss: Tensor) -> Tensor:
    return loss.clone()


def _backend(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> Linked:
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
    marks = module.graph.find_nodes(op="call_function", target=_mark_loss)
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
    relink = partial(_handing_over, graph)
    return Linked(relink(), relink if cache.digest else UNCOVERED, cache.digest)


def _handing_over(graph: LossGraph, *_: Any) -> Callable[..., Any]:
    return lambda *inputs: current_runner.get()(graph, inputs)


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
