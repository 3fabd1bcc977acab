"""The compiled steps of one wrapped model, one for each set of padded shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch2xla import backend
from torch2xla._compat._torch import dynamo, pytree
from torch2xla.bounded import BoundedTable
from torch2xla.frontend.compiler import Entry
from torch2xla.frontend.settings import Settings
from torch2xla.generation.recurrent import prompt_step
from torch2xla.generation.steps import decode_step, forward_step
from torch2xla.generation.warming import History
from torch2xla.options import Contract, Options
from torch2xla.runtime import weights
from torch2xla.runtime.precompile import warm_graphs

# A tensor's place among a step's arguments, and one of its dimensions.
Dimension = tuple[str, int]

_WHOLE_CALLS = (forward_step, prompt_step)

# The arguments of the step that is being called, and the dimensions to trace as symbols.
_current_call: ContextVar[tuple[Any, frozenset[Dimension]]] = ContextVar("current_call")


class _Route(NamedTuple):
    """The traced step that serves one set of shapes."""

    step: Callable[..., Any]
    entry: Entry
    sizes: dict[Dimension, int]
    symbolic: frozenset[Dimension]

    def suits(self, sizes: dict[Dimension, int]) -> bool:
        """Dynamo takes no symbol for a size of one."""
        return all(n > 1 if d in self.symbolic else n == self.sizes[d] for d, n in sizes.items())


class Programs:
    """A step's first shape is traced statically, which is quickest. Later ones share a trace.

    Left to itself Dynamo would send the first shape to that symbolic graph too, where XLA would
    compile it again. So each trace has an Entry of its own, and each shape stays with one.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self.options = settings, settings.options
        exact = {**settings.given, "new_shapes": "compile", "buckets": None}
        self._exact = Settings(settings.fullgraph, False, exact)
        self._routes: BoundedTable[Hashable, _Route] = BoundedTable()
        self._unbucketed: BoundedTable[Hashable, Entry] = BoundedTable()
        self.history = History()
        # For a recurrent model, why its prompts cannot be padded, or None.
        self.padding_trials: BoundedTable[Hashable, str | None] = BoundedTable()

    def warm_up(self, wrap: Callable[[Any], Any]) -> None:
        if (model := self.history.model()) is not None:
            self.history.rehearse(wrap(model))
        warm_graphs(self._exact.options)

    def bucketed(self, step: Callable[..., Any], inputs: Any, *sizes: int) -> Callable[..., Any]:
        """For inputs that take few shapes, which therefore always compile.

        The shapes of `inputs` and the `sizes` must settle those of all of the step's arguments.
        """
        leaves = pytree.tree_leaves(inputs)
        key = (step, tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor)), sizes)

        def run(*args: Any) -> Any:
            route = self._routes.obtain(key, lambda: self._route(step, args))
            token = _current_call.set((args, route.symbolic))
            try:
                return route.entry(*args)
            finally:
                _current_call.reset(token)

        return run

    def unbucketed(self, step: Callable[..., Any]) -> Entry:
        """For inputs of any shape, which the `new_shapes` option decides on."""
        return self._unbucketed.obtain(step, lambda: Entry(step, self._settings, _compile_step))

    def _route(self, step: Callable[..., Any], args: Any) -> _Route:
        sizes = {(path, d): n for path, x in _tensors(args) for d, n in enumerate(x.shape)}
        routes = (route for _, route in self._routes.items())
        alike = [r for r in routes if r.step is step and r.sizes.keys() == sizes.keys()]
        if (known := next((route for route in alike if route.suits(sizes)), None)) is not None:
            return known._replace(sizes=sizes)
        changed = (d for route in alike for d, n in sizes.items() if route.sizes[d] != n > 1)
        # A scan's code depends on its length, so a symbol would not spare the next trace.
        is_static = self._settings.dynamic is False or step is prompt_step
        symbolic = frozenset(() if is_static else changed)
        return _Route(step, Entry(step, self._exact, _compile_step, _marked), sizes, symbolic)


def _tensors(args: Any) -> Iterator[tuple[str, Tensor]]:
    leaves, _ = pytree.tree_flatten_with_path(args)
    return ((pytree.keystr(path), leaf) for path, leaf in leaves if isinstance(leaf, Tensor))


def _marked() -> AbstractContextManager[None]:
    args, symbolic = _current_call.get()
    return dynamo.symbolic_meanwhile(
        [(x, d) for path, x in _tensors(args) for d in range(x.ndim) if (path, d) in symbolic]
    )


def _compile_step(module: torch.fx.GraphModule, example_inputs: Any, options: Options) -> Any:
    # After a graph break no graph is a whole step, and the caller's own loop does the repeating.
    is_loop = dynamo.is_whole_frame(module, decode_step.__name__)
    contract = Contract(disposable_state=True, repeats=is_loop)
    run = backend.compile_dynamo_graph(module, example_inputs, options, contract)
    if is_loop or any(dynamo.is_whole_frame(module, f.__name__) for f in _WHOLE_CALLS):
        return run

    def run_and_fetch(*inputs: Any) -> Any:
        """PyTorch goes on from here, and may read the cache."""
        results = run(*inputs)
        weights.fetch(*inputs)
        return results

    return run_and_fetch
