"""Runs a traced loss and the optimizer's update as one program, and commits what it gave."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2xla._compat import _torch
from torch2xla._compat._torch import training
from torch2xla._support.bounded import BoundedTable
from torch2xla._support.waiting import waiting
from torch2xla.capture.linking import build_graph
from torch2xla.compiler.cache.outlines import derived
from torch2xla.compiler.targets.discovery import home_device
from torch2xla.compiler.targets.placement import target_for
from torch2xla.graph.spec import describe
from torch2xla.options import Contract, Options
from torch2xla.runtime import weights
from torch2xla.runtime.compiled_graph import Run
from torch2xla.runtime.overlap import OverlapError
from torch2xla.training.assembly import assemble
from torch2xla.training.devices import Residency
from torch2xla.training.errors import CannotFuse
from torch2xla.training.loss import LossGraph, check_trains_something
from torch2xla.training.progress import Progress
from torch2xla.training.recipe import Play, Recipe
from torch2xla.training.rehearsal import Update, rehearse

_HOOKED = "a parameter has a gradient hook"


class FusedStep:
    def __init__(self, progress: Progress, options: Options, residency: Residency | None) -> None:
        self.progress, self.options = progress, options
        self._residency = residency
        self.graphs: BoundedTable[Hashable, Run] = BoundedTable()

    def __call__(self, loss: LossGraph, loss_inputs: Sequence[Any]) -> Sequence[Any]:
        """Takes the step, and gives the outputs of Dynamo's graph."""
        with _torch.no_torch_function(), torch.no_grad(), _torch.no_autocast():
            return self._run(loss, loss_inputs)

    def _run(self, loss: LossGraph, loss_inputs: Sequence[Any]) -> Sequence[Any]:
        progress, optimizer = self.progress, self.progress.optimizer
        params = progress.parameters()
        reached = _reached(loss, loss_inputs, params)
        is_last = progress.is_last
        trained = [key for key in params if key in reached or (is_last and key in progress.pending)]
        totals = {key: progress.total(params[key]) for key in trained if progress.accumulate > 1}
        updates = rehearse(optimizer, set(trained), loss_inputs) if is_last else []
        inputs = [[update.inputs(optimizer, unit) for unit in update.units] for update in updates]
        if self._residency is not None:
            state = [(total, params[key]) for key, total in totals.items()]
            self._residency.trained.keep(loss_inputs, [*state, *_state_of(updates, inputs)])

        # Each tensor is passed once. Where it is passed is part of what tells programs apart.
        positions = dict(zip(map(id, loss_inputs), itertools.count()))
        others: list[Any] = [number for update in updates for number in update.numbers]
        places = []
        for tensor in itertools.chain(totals.values(), *itertools.chain(*inputs)):
            if id(tensor) not in positions and tensor is not None:
                positions[id(tensor)] = len(loss_inputs) + len(others)
                others.append(tensor)
            places.append(positions.get(id(tensor)))
        order = dict(zip(params, itertools.count()))
        key = (
            *(loss, is_last, tuple(places), tuple((order[k], positions.get(k)) for k in trained)),
            *(_signature(update, order) for update in updates),
        )
        if (graph := self.graphs.get(key)) is None:
            tracked = (params[k] for k in reached if params[k].requires_grad)
            if any(map(training.has_accumulator_hooks, tracked)):
                raise CannotFuse(_HOOKED)
            for update in updates:
                update.check_nothing_was_kept(optimizer)
            with waiting(f"tracing {type(optimizer).__name__}"):
                placement = self._residency.placement if self._residency else None
                pairs = zip(updates, inputs, strict=True)
                recipe = Recipe(
                    tuple(describe(x) if isinstance(x, Tensor) else None for x in others),
                    tuple(order.get(id(loss_inputs[i])) for i in loss.differentiated),
                    tuple(order[k] for k in trained),
                    tuple((order[k], positions[id(total)]) for k, total in totals.items()),
                    tuple(Play.of(*pair, order, positions) for pair in pairs),
                    progress.divisor,
                    is_last,
                    progress.max_grad_norm,
                    target_for(home_device([describe(params[trained[0]])]), placement).is_one_gpu,
                )
                graph = self.graphs.put(key, self._build(loss, recipe))

        if self._residency is None or self.options.verify:
            weights.fetch(*loss_inputs, *others)
        try:
            results = graph([*loss_inputs, *others])
        except OverlapError:
            raise CannotFuse("it updates a tensor that shares its memory with another") from None
        count = len(results) - is_last - sum(len(u.units) * len(u.tape.outputs) for u in updates)
        rest = iter(results[count:])
        grad_norm = next(rest, None)
        for update, tensors in zip(updates, inputs, strict=True):
            update.commit(optimizer, tensors, rest)
        progress.advance(trained, grad_norm)
        return results[:count]

    def _build(self, loss: LossGraph, recipe: Recipe) -> Run:
        [outline], _ = derived(
            loss.outline,
            recipe.setting(),
            lambda: ([assemble(loss, recipe)], None),
            self.options,
        )
        return build_graph(outline, self.options, Contract(always_compiles=True))


def _reached(loss: LossGraph, inputs: Sequence[Any], params: dict[int, Tensor]) -> set[int]:
    """The ids of the optimizer's parameters that get a gradient."""
    reached = set()
    for position in loss.differentiated:
        tensor = inputs[position]
        if not tensor.is_leaf:
            raise CannotFuse("an input has an autograd history from outside loss_fn")
        if training.has_gradient_hooks(tensor):
            raise CannotFuse(_HOOKED)
        if id(tensor) in params:
            reached.add(id(tensor))
    check_trains_something(reached)
    return reached


def _state_of(updates: list[Update], inputs: list[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter and each tensor of optimizer state, with the parameter that it belongs to."""
    for update, of_units in zip(updates, inputs, strict=True):
        for unit, tensors in zip(update.units, of_units, strict=True):
            for source, tensor in zip(update.sources, tensors, strict=True):
                if source.kind in ("param", "state", "fill"):
                    yield tensor, unit[source.position]


def _signature(update: Update, order: dict[int, int]) -> Hashable:
    gradients = tuple(
        source.position if source.kind == "grad" else None for source in update.sources
    )
    return update.tape, gradients, tuple(order[id(p)] for unit in update.units for p in unit)
