"""Joins the loss, accumulation, clipping and the optimizer's tapes into one captured graph.

Everything but the loss is traced once for each distinct shape, and copied for each parameter.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from torch2xla._compat import _torch
from torch2xla.capture.functional import trace_joint
from torch2xla.graph.editing import add_input, add_write
from torch2xla.graph.facts import facts, note
from torch2xla.graph.ops import is_write, placeholders, with_roles
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of
from torch2xla.training.loss import LossGraph
from torch2xla.training.norms import norm_in_groups, norm_of_norms
from torch2xla.training.recipe import Play, Recipe


def assemble(loss: LossGraph, recipe: Recipe) -> fx.Graph:
    with _torch.no_torch_function(), torch.no_grad(), _torch.no_autocast():
        assembly = _Assembly(loss, recipe)
        assembly.accumulate(recipe.totals, recipe.divisor, recipe.is_last)
        if recipe.is_last:
            assembly.clip(recipe.trained, recipe.max_grad_norm, recipe.is_one_gpu)
        for play in recipe.plays:
            assembly.update(play)
        return assembly.finish()


class _Assembly:
    def __init__(self, loss: LossGraph, recipe: Recipe) -> None:
        self.graph = graph = fx.Graph()
        self._templates: dict[Hashable, fx.Graph] = {}
        self._units = itertools.count()
        self._fake_mode = _torch.FakeTensorMode(allow_non_fake_inputs=True)
        own = [graph.node_copy(node) for node in placeholders(loss.outline.graph)]
        others = [self._placeholder(i, spec) for i, spec in enumerate(recipe.others)]
        self._inputs = [*own, *others]
        self._numbers = (node for node in others if isinstance(spec_of(node), ScalarSpec))
        # The latest value of each node that has been written in place.
        self._latest: dict[fx.Node, fx.Node] = {}

        results = self._inline(loss.outline.graph, own, {})
        count = len(results) - len(loss.differentiated)
        self.outputs: list[Any] = results[:count]
        self.grads = dict(zip(recipe.differentiated, results[count:], strict=True))

    def accumulate(self, totals: Sequence[tuple[int, int]], count: int, is_last: bool) -> None:
        """Adds each gradient's share to its total. The last call uses up the totals."""

        def add(total: Tensor, grad: Tensor | None = None) -> list[Tensor]:
            if grad is not None:
                total.add_(grad / count)
            if not is_last:
                return []
            result = total.clone()
            total.zero_()
            return [result]

        for key, total in totals:
            nodes = [self._inputs[total], *([self.grads[key]] if key in self.grads else [])]
            for result in self._call("accumulate", add, nodes):
                self.grads[key] = result

    def clip(self, keys: Sequence[int], max_norm: float | None, is_one_gpu: bool) -> None:
        """Outputs the gradients' norm, and scales them as `clip_grad_norm_` does."""
        grads = [self.grads[key] for key in keys]
        total = (norm_in_groups if is_one_gpu else norm_of_norms)(self._call, grads)
        self.outputs.append(total)
        if max_norm is not None:
            [scale] = self._call("scale", lambda n: [(max_norm / (n + 1e-6)).clamp(max=1)], [total])
            for key in keys:
                [self.grads[key]] = self._call("clip", _scaled, [self.grads[key], scale])

    def update(self, play: Play) -> None:
        # Floats that no code would hold mark the places of the tape's numbers in its trace.
        marks = {
            0.5 + (i + 1) * 2**-40 * 1.000123: next(self._numbers) for i in range(play.numbers)
        }

        def replay(*tensors: Tensor) -> list[Tensor]:
            return play.tape.replay(tensors, list(marks))

        for unit in play.units:
            nodes = [self.grads[x.at] if x.is_gradient else self._inputs[x.at] for x in unit]
            specs = [operand.spec for operand in unit]
            last = next(iter(reversed(self.graph.nodes)))
            self.outputs += self._call(play.tape, replay, nodes, specs, marks)
            self._name_calls_after(last, f"optimizer.{next(self._units)}")

    def finish(self) -> fx.Graph:
        for target, value in self._latest.items():
            if target.op == "placeholder":
                add_write(target, value)
        self.graph.output(tuple(self.outputs))
        for node in reversed(list(self.graph.nodes)):
            # Checks give no value, and must stay.
            is_value = spec_of(node) is not None and spec_of(node) != ()
            if is_value and node.op != "placeholder" and not node.users and not node.is_impure():
                self.graph.erase_node(node)
        return with_roles(self.graph)

    def _name_calls_after(self, last: fx.Node, path: str) -> None:
        """As a module of their own, which a profile shows and which is lowered once a shape."""
        for node in itertools.takewhile(lambda n: n is not last, reversed(self.graph.nodes)):
            note(node, origin=facts(node).origin._replace(module_path=path))

    def _placeholder(self, position: int, spec: TensorSpec | None) -> fx.Node:
        number = ScalarSpec(float, sympy.Symbol(f"number{position}", real=True))
        return add_input(self.graph, f"update_{position}", spec=spec or number)

    def _call(
        self,
        name: Hashable,
        function: Callable[..., Sequence[Tensor]],
        nodes: Sequence[fx.Node],
        specs: Sequence[Any] | None = None,
        marks: dict[float, fx.Node] | None = None,
    ) -> list[fx.Node]:
        specs = specs or [spec_of(node).reshaped(spec_of(node).shape) for node in nodes]
        key = (name, *specs)
        if key not in self._templates:
            with _torch.neutral_dispatch(), self._fake_mode:
                joint = trace_joint(lambda *xs: (function(*xs), ()), [s.empty() for s in specs])
                self._templates[key] = joint.captured()
        return self._inline(self._templates[key], nodes, marks or {})

    def _inline(
        self, traced: fx.Graph, nodes: Sequence[fx.Node], marks: dict[float, fx.Node]
    ) -> list[Any]:
        latest = [self._latest.get(node, node) for node in nodes]
        copies: dict[fx.Node, Any] = dict(zip(placeholders(traced), latest, strict=True))
        results: Any = self.graph.graph_copy(traced, copies)
        if marks:
            for copy in (copies[node] for node in traced.nodes if node.op == "call_function"):
                copy.args, copy.kwargs = fx.node.map_aggregate(  # type: ignore[misc]
                    (copy.args, copy.kwargs), lambda v: marks.get(v, v) if type(v) is float else v
                )
        inputs = dict(zip(placeholders(traced), nodes, strict=True))
        for write in filter(is_write, traced.nodes):
            self._latest[inputs[write.args[0]]] = copies[write].args[1]
            self.graph.erase_node(copies[write])
        return list(results)


def _scaled(grad: Tensor, scale: Tensor) -> list[Tensor]:
    return [(grad * scale).to(grad.dtype)]
