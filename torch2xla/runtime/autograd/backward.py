"""Runs a backward graph without the results that the loss does not use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, fx

from torch2xla._support.bounded import BoundedTable
from torch2xla.compiler.cache.outlines import Outline
from torch2xla.graph.editing import Inserter, copy_of, remove_unused
from torch2xla.graph.ops import placeholders, view_root
from torch2xla.graph.spec import ScalarSpec, TensorSpec, spec_of
from torch2xla.runtime.compiled_graph import Build, Run

aten = torch.ops.aten


class Backward:
    """Zeros would not do for a missing tangent: times an infinite slope, they give NaN."""

    def __init__(self, outline: Outline, build: Build) -> None:
        self.outline, self._run, self._build = outline, build(outline), build
        self._pruned: BoundedTable[frozenset[int], Run] = BoundedTable()

    def __call__(self, inputs: list[Any], missing: frozenset[int]) -> Any:
        """The tangents at the `missing` positions are not read."""
        if not missing:
            return self._run(inputs)
        if len(missing) == self._tangent_count:
            return [None] * len(self.outline.results)
        return self._pruned.obtain(missing, partial(self._without, missing))(inputs)

    @cached_property
    def _tangent_count(self) -> int:
        return len(tangents_of(self.outline.graph))

    def _without(self, missing: frozenset[int]) -> Run:
        graph = copy_of(self.outline.graph)
        _prune(graph, missing)
        return self._build(Outline(graph))


def missing_among(tangents: Sequence[Tensor | None]) -> frozenset[int]:
    return frozenset([i for i, tangent in enumerate(tangents) if tangent is None])


def tangents_of(graph: fx.Graph) -> list[fx.Node]:
    return [n for n in placeholders(graph) if "tangents" in n.name and "token" not in n.name]


def _prune(graph: fx.Graph, missing: frozenset[int]) -> None:
    """Leaves out the steps that eager would not run: those that only missing tangents reach."""
    tangents = tangents_of(graph)
    absent = {tangents[i] for i in missing}
    present = set(tangents) - absent
    for node in graph.nodes:
        is_size = isinstance(spec := spec_of(node), ScalarSpec) and spec.kind is int
        if not present.isdisjoint(node.all_input_nodes) and not is_size:
            present.add(node)
        elif not absent.isdisjoint(node.all_input_nodes) and not is_size:
            absent.add(node)
    end = graph.output_node()
    end.args = fx.node.map_arg(end.args, lambda node: None if node in absent else node)
    joined = (x for node in present if _only_gathers(node) for x in node.all_input_nodes)
    zeroed = {view_root(x) for x in joined if x in absent}.union(tangents[i] for i in missing)
    for node in [node for node in graph.nodes if node in zeroed]:
        spec = spec_of(node)
        if isinstance(spec, TensorSpec) and (spec.dtype.is_floating_point or spec.dtype.is_complex):
            readers, spec = set(node.users), replace(spec, offset=0)
            before = placeholders(graph)[-1] if node.op == "placeholder" else node
            zeros = Inserter(before.next)(aten.zeros_like.default, node, spec=spec)
            node.replace_all_uses_with(zeros, readers.__contains__)
    remove_unused(graph, {node for node in absent if node.op == "call_function"})


def _only_gathers(node: fx.Node) -> bool:
    """False where a user's backward multiplies one gradient by a function of another."""
    is_sum = node.target in (aten.add.Tensor, aten.sub.Tensor)
    return is_sum or torch.Tag.pointwise not in getattr(node.target, "tags", ())
