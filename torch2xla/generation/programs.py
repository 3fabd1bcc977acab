"""The compiled steps of one wrapped model, one for each set of padded shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from torch2xla import backend
from torch2xla._compat._torch import dynamo, pytree
from torch2xla.bounded import BoundedTable
from torch2xla.frontend.compiler import Entry
from torch2xla.frontend.settings import Settings
from torch2xla.generation.steps import decode_step, forward_step
from torch2xla.generation.warming import History
from torch2xla.options import Contract, Options
from torch2xla.runtime.warming import warm_graphs
from torch2xla.runtime.weights import residence


class Programs:
    """Each shape is traced statically and on its own.

    Left to itself Dynamo would trace a second shape symbolically, which is slower, and then send
    the first shape to that graph too, where XLA would compile it again.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self.options = settings, settings.options
        self._static = Settings(settings.fullgraph, False, {**settings.given, **_ALWAYS_COMPILE})
        self._entries: BoundedTable[Hashable, Entry] = BoundedTable()
        self.history = History()

    def warm_up(self, wrap: Callable[[Any], Any]) -> None:
        if (model := self.history.model()) is not None:
            self.history.rehearse(wrap(model))
        warm_graphs(self._static.options)

    def bucketed(self, step: Callable[..., Any], inputs: Any, *sizes: int) -> Entry:
        """For inputs that take few shapes, which therefore always compile."""
        leaves = pytree.tree_leaves(inputs)
        shapes = tuple(leaf.shape for leaf in leaves if isinstance(leaf, torch.Tensor))
        return self._entry(step, self._static, (step, shapes, sizes))

    def unbucketed(self, step: Callable[..., Any]) -> Entry:
        """For inputs of any shape, which the `new_shapes` option decides on."""
        return self._entry(step, self._settings, step)

    def _entry(self, step: Callable[..., Any], settings: Settings, key: Hashable) -> Entry:
        return self._entries.obtain(key, lambda: Entry(step, settings, _compile_step))


_ALWAYS_COMPILE = {"new_shapes": "compile"}


def _compile_step(module: torch.fx.GraphModule, example_inputs: Any, options: Options) -> Any:
    # After a graph break no graph is a whole step, and the caller's own loop does the repeating.
    is_loop = dynamo.is_whole_frame(module, decode_step.__name__)
    contract = Contract(disposable_state=True, repeats=is_loop)
    run = backend.compile_dynamo_graph(module, example_inputs, options, contract)
    if is_loop or dynamo.is_whole_frame(module, forward_step.__name__):
        return run

    def run_and_fetch(*inputs: Any) -> Any:
        """PyTorch goes on from here, and may read the cache."""
        results = run(*inputs)
        residence.fetch(*inputs)
        return results

    return run_and_fetch
