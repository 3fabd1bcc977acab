"""Traces and differentiates one block by itself, as a template for all the blocks like it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torch2xla._compat import _torch
from torch2xla._compat._torch import aot, training
from torch2xla.capture.functional import Joint, Seeds, trace_joint
from torch2xla.graph.ops import placeholders
from torch2xla.graph.spec import describe


class NoTemplate(Exception):
    """A copy of the block's aten ops would not do all that its calls do."""


@dataclass(frozen=True, eq=False)
class Template:
    """Nodes of one aten graph. Each has its fake value."""

    module: fx.GraphModule
    inputs: list[fx.Node]
    forward: list[fx.Node]
    # The new value of each input at `written`, and then the block's results.
    results: list[fx.Node]
    written: list[int]
    # By position: a tangent for each of `results` that needs one, and the inputs' gradients.
    tangents: dict[int, fx.Node]
    backward: list[fx.Node]
    gradients: dict[int, fx.Node]
    # The inputs whose memory the backward reads.
    saved: list[int]
    # Which of the block's calls each node comes from.
    calls: dict[fx.Node, int]


def trace_template(
    block: fx.Graph, args: Sequence[Any], decompositions: _torch.Decompositions | None
) -> Template:
    """In the midst of another trace, for the arguments that it has reached."""
    tracer, fake_mode = _Tracer(block), aot.active_fake_mode()
    assert fake_mode is not None
    tensors = [x for x in args if isinstance(x, Tensor)]
    likes = [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors]
    with _torch.no_dispatch_modes(), fake_mode:
        made = (
            torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=tracked)
            for shape, strides, dtype, device, tracked in likes
        )
        fakes = [next(made) if isinstance(x, Tensor) else x for x in args]
        joint = trace_joint(
            tracer.forward, fakes, decompositions, lambda x: x if is_plain(x) else x.clone()
        )
    return tracer.template(joint)


def is_plain(tensor: Tensor) -> bool:
    """Whether its shape, strides and dtype tell all that a trace can ask of it."""
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return False
    return describe(tensor).offset == 0 and not training.has_known_value(tensor)


class _Tracer(fx.Interpreter):
    def __init__(self, block: fx.Graph) -> None:
        super().__init__(torch.nn.Module(), graph=block)
        self._positions = {
            n: i for i, n in enumerate(n for n in block.nodes if n.op != "placeholder")
        }
        self._calls: dict[fx.Node, int] = {}
        self._hooked: set[Any] = {None}
        self._forward: set[fx.Node] = set()
        self._tracked: list[int] = []

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if n.op.startswith("call"):
            position = self._positions[n]
            self._claim(position)
            leaves = _torch.pytree.tree_leaves(result)
            steps: list[Any] = [getattr(x, "grad_fn", None) for x in leaves]
            while steps:
                if (step := steps.pop()) not in self._hooked:
                    self._hooked.add(step)
                    step.register_hook(lambda *_: self._claim(position))
                    steps += [earlier for earlier, _ in step.next_functions]
        return result

    def _claim(self, position: int) -> None:
        """Notes that the nodes traced since the last claim come from this call."""
        for node in reversed(get_proxy_mode().tracer.graph.nodes):  # type: ignore[union-attr]
            if node in self._calls:
                break
            self._calls[node] = position

    def forward(self, *inputs: Any) -> tuple[list[Tensor], Seeds]:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        was_tracked = [x.requires_grad for x in tensors]
        results = self.run(*inputs)
        if was_tracked != [x.requires_grad for x in tensors]:
            raise NoTemplate("it gives an input a history")
        if any(x.requires_grad and training.was_written(x) for x in tensors):
            raise NoTemplate("it writes an input that needs a gradient")
        if shares_storage([*tensors, *results]) or not all(map(is_plain, results)):
            raise NoTemplate("a result shares memory")
        for tensor in (*tensors, *results):
            training.from_fun(tensor)  # which traces any pending write through a view
        self._claim(0)
        self._forward = set(self._calls)
        self._tracked = [i for i, result in enumerate(results) if result.requires_grad]
        seeds = [(results[i], torch.empty_like(results[i])) for i in self._tracked]
        return [*results, *(tangent for _, tangent in seeds)], seeds

    def template(self, joint: Joint) -> Template:
        graph = joint.module.graph
        inputs, (new_values, given, gradients) = placeholders(graph), joint.outputs(graph)
        body = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        if any(isinstance(node.target, _torch.HigherOrderOperator) for node in body):
            raise NoTemplate("it has a side effect")
        if joint.reshapes_an_input:
            raise NoTemplate("it reshapes an input in place")
        count = len(given) - len(self._tracked)
        positions = (len(new_values) + i for i in self._tracked)
        tangents = dict(zip(positions, given[count:], strict=True))
        backward = [n for n in body if n not in self._forward and n not in tangents.values()]
        values = (x.meta.get("val") for node in backward for x in node.all_input_nodes)
        read = {_torch.storage_id(value) for value in values if isinstance(value, Tensor)}
        held = ((i, node.meta.get("val")) for i, node in enumerate(inputs))
        return Template(
            module=joint.module,
            inputs=inputs,
            forward=[node for node in body if node in self._forward],
            results=[*new_values, *given[:count]],
            written=joint.written,
            tangents=tangents,
            backward=backward,
            gradients=gradients,
            saved=[i for i, x in held if isinstance(x, Tensor) and _torch.storage_id(x) in read],
            calls=self._calls,
        )


def shares_storage(values: Sequence[Any]) -> bool:
    storages = [_torch.storage_id(value) for value in values if isinstance(value, Tensor)]
    return len(set(storages)) < len(storages)
