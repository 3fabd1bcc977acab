"""Spares torch the tracing of each repeat of a block.

While the whole graph is traced, a repeated block is one op forward and one op backward. Each is
then replaced by a copy of the block's template, so the result is the graph of an ordinary trace.
"""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import aot
from torch2xla.capture.blocks import Block, example, only_read_by, repeated_blocks, with_calls_for
from torch2xla.capture.templates import Template, is_plain, shares_storage, trace_template
from torch2xla.compiler.cache.key import tracing_switches
from torch2xla.errors import summary
from torch2xla.graph.ops import placeholders
from torch2xla.graph.spec import NUMBER_TYPES, ScalarSpec, describe

log = logging.getLogger(__name__)

T = TypeVar("T")

_VALUES = ("val", "tensor_meta")
_serial_numbers = itertools.count()
# An op can carry a number, and not an object.
_stamps: weakref.WeakValueDictionary[int, Stamp] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Stamp:
    """One use of a template."""

    template: Template
    block: Block
    # For each of its inputs that the trace does not see, the position among the graph's.
    hidden: dict[int, int]
    serial: int = field(default_factory=lambda: next(_serial_numbers))


def with_blocks_traced_once(
    module: fx.GraphModule,
    trace: Callable[[Sequence[Any]], T],
    inputs: Sequence[Any],
    decompositions: _torch.Decompositions | None = None,
    may_hide: bool = False,
) -> T:
    """Calls `trace`, which traces `module` at some inputs and gives the aten graph to `stamp_out`.

    With `may_hide`, a weight that only such blocks read, and that needs no gradient, is None there.
    AOTAutograd would spend longer on each than on an op.
    """
    whole = module.graph
    blocks = repeated_blocks(whole)
    weights = only_read_by(blocks, whole) if blocks and may_hide else {}
    for hidden in (weights, {}) if weights else [{}] * bool(blocks):
        module.graph = with_calls_for(whole, blocks, _Templates(decompositions, hidden).caller)
        positions = set(hidden.values())
        try:
            return trace([None if i in positions else x for i, x in enumerate(inputs)])
        except aot.RestartAnalysis:
            raise
        except _NeedsWeights:
            continue
        except Exception as error:  # The ordinary trace raises it again, if it is the user's.
            log.info("Tracing every repeat of a block: %s", summary(error))
            break
        finally:
            module.graph = whole
    return trace(inputs)


class _NeedsWeights(Exception):
    """A block has to run, or writes to a weight."""


class _Templates:
    def __init__(
        self, decompositions: _torch.Decompositions | None, hidden: dict[fx.Node, int]
    ) -> None:
        self._decompositions, self._hidden = decompositions, hidden
        self._known: dict[Any, Template | None] = {}
        self._stamps: list[Stamp] = []

    def caller(self, block: Block) -> Callable[..., Any]:
        hidden = {i: self._hidden[x] for i, x in enumerate(block.inputs) if x in self._hidden}

        def call_block(*args: Any) -> Any:
            template = self._find(block, args)
            is_usable = template is not None and not (template.written and shares_storage(args))
            if template is None or not is_usable or hidden.keys() & template.written:
                if hidden:
                    raise _NeedsWeights
                return block.run(args)
            self._stamps.append(stamp := Stamp(template, block, hidden))
            _stamps[stamp.serial] = stamp
            results = _Stamped.apply(stamp, *args)
            for position, value in zip(template.written, results, strict=False):
                args[position].copy_(value)
            return results[len(template.written) :]

        return call_block

    def _find(self, block: Block, args: Sequence[Any]) -> Template | None:
        if _torch.transforms_active() or _torch.has_tangent(args):
            return None
        if not all(is_plain(x) for x in args if isinstance(x, Tensor)):
            return None
        pairs = zip(args, block.inputs, strict=True)
        args = [example(node) if x is None else x for x, node in pairs]
        tracked = (x.requires_grad for x in args if isinstance(x, Tensor))
        key = block.key, describe(args), *tracked, repr(tracing_switches())
        if key not in self._known:
            try:
                self._known[key] = trace_template(block.graph, args, self._decompositions)
            except Exception as error:
                log.info("A repeated block has no template: %s", summary(error))
                self._known[key] = None
        return self._known[key]


class _Stamped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stamp: Stamp, *args: Any) -> tuple[Tensor, ...]:
        template = stamp.template
        tensors = [x for x in args if isinstance(x, Tensor)]
        sizes = [x for x in args if not isinstance(x, Tensor | None)]
        ctx.link, *results = _FORWARD(stamp.serial, tensors, sizes)
        ctx.stamp = stamp
        ctx.save_for_backward(*(args[i] for i in template.saved))
        ctx.mark_non_differentiable(
            *(x for i, x in enumerate(results) if i not in template.tangents)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        template, _ = ctx.stamp.template, ctx.saved_tensors  # which raises if one was overwritten
        tangents = [_laid_out(grads[i], like) for i, like in template.tangents.items()]
        found = _BACKWARD(ctx.stamp.serial, ctx.link, tangents)
        by_position = dict(zip(template.gradients, found, strict=True))
        return None, *map(by_position.get, range(len(template.inputs)))


def _laid_out(grad: Tensor | None, like: fx.Node) -> Tensor:
    # Zeros would not do for a missing one: times an infinite slope, they give NaN.
    if grad is None or torch.is_grad_enabled():
        raise NotImplementedError("its backward lacks a tangent, or is itself differentiated")
    if describe(grad) == describe(like.meta["val"]):
        return grad
    strides = aot.traced_strides(like)
    order = sorted(range(grad.ndim), key=strides.__getitem__, reverse=True)
    dense = grad.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(grad.ndim)])


def _fakes_like(nodes: Any) -> list[Tensor]:
    values = (node.meta["val"] for node in nodes)
    return [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in values
    ]


# The forward's first result leads the backward to it.
torch.library.define(
    "torch2xla::block", "(int serial, Tensor[] tensors, SymInt[] sizes) -> Tensor[]"
)
torch.library.define(
    "torch2xla::block_backward", "(int serial, Tensor link, Tensor[] tangents) -> Tensor[]"
)
_FORWARD, _BACKWARD = torch.ops.torch2xla.block.default, torch.ops.torch2xla.block_backward.default


@torch.library.register_fake(_FORWARD)
def _(serial: int, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    results = _fakes_like(_stamps[serial].template.results)
    return [torch.empty(0, device=results[0].device), *results]


@torch.library.register_fake(_BACKWARD)
def _(serial: int, link: Tensor, tangents: list[Tensor]) -> list[Tensor]:
    return _fakes_like(_stamps[serial].template.gradients.values())


def stamp_out(module: fx.GraphModule) -> None:
    """Edits a traced aten graph: each block's op becomes the nodes of its template."""
    graph = module.graph
    copies_of: dict[int, dict[fx.Node, Any]] = {}
    numbers: dict[ScalarSpec, fx.Node] = {}
    calls = [node for node in graph.nodes if node.target in (_FORWARD, _BACKWARD)]
    inputs = {_torch.input_position(node): node for node in placeholders(graph)}
    for call in calls:
        serial, first, second = cast(Any, call.args)
        stamp = _stamps[serial]
        template, copies = stamp.template, copies_of.setdefault(serial, {})
        if call.target is _FORWARD:
            tensors, sizes = iter(first), iter(second)
            for i, node in enumerate(template.inputs):
                if i in stamp.hidden:
                    copies[node] = weight = inputs[stamp.hidden[i]]
                    weight.meta |= {k: node.meta[k] for k in _VALUES if k in node.meta}
                else:
                    is_tensor = isinstance(node.meta.get("val"), Tensor)
                    copies[node] = next(tensors if is_tensor else sizes)
            nodes, results = template.forward, [None, *template.results]
        else:
            copies.update(zip(template.tangents.values(), second, strict=True))
            nodes, results = template.backward, list(template.gradients.values())
        with graph.inserting_before(call):
            for node in nodes:
                copies[node] = _copy(node, copies, stamp, call)
                if type(value := node.meta.get("val")) in NUMBER_TYPES:  # else each would be saved
                    copies[node] = numbers.setdefault(describe(value), copies[node])
        for item in list(call.users):
            if (result := results[cast(int, item.args[1])]) is not None:
                _pass_on(item, copies[result])
    if calls:
        graph.eliminate_dead_code()
        module.recompile()


def _copy(node: fx.Node, copies: dict[fx.Node, Any], stamp: Stamp, call: fx.Node) -> fx.Node:
    copy = call.graph.node_copy(node, copies.__getitem__)
    if node.op == "get_attr":
        copy.target = f"block_{stamp.serial}{node.target}"
        setattr(
            call.graph.owning_module, copy.target, getattr(stamp.template.module, str(node.target))
        )
    source = stamp.block.nodes[stamp.template.calls.get(node, 0)]
    copy.meta = {
        **{name: call.meta[name] for name in ("partitioner_tag",) if name in call.meta},
        **{name: node.meta[name] for name in _VALUES if name in node.meta},
        **{name: source.meta.get(name) for name in ("stack_trace", "nn_module_stack")},
    }
    return copy


def _pass_on(item: fx.Node, value: fx.Node) -> None:
    """Also past the copy by which a written input got its new value."""
    for user in list(item.users):
        is_copy = user.target is torch.ops.aten.copy.default and user.args[1] is item
        if is_copy and describe(user.meta["val"]) == describe(value.meta["val"]):
            user.replace_all_uses_with(value)
    item.replace_all_uses_with(value)
