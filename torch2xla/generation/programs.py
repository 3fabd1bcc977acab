"""The compiled steps of one wrapped model, and the evidence that each may run on padded inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch2xla._compat import _transformers
from torch2xla._compat._torch import dynamo, pytree
from torch2xla._support.bounded import BoundedTable
from torch2xla.capture.dynamo.compiler import Entry
from torch2xla.capture.dynamo.frames import Backend, compile_dynamo_graph
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.capture.linking import Call, Linked, build_graph
from torch2xla.compiler.cache.outlines import Outline
from torch2xla.errors import summary
from torch2xla.generation.evidence import (
    Axis,
    Evidence,
    Unproved,
    foreign_parts,
    has_patches,
    is_library_code,
    is_transformers_file,
)
from torch2xla.generation.proof import sizes_seen
from torch2xla.graph.ops import op_name, placeholders, where
from torch2xla.graph.spec import spec_of
from torch2xla.options import Contract, Options
from torch2xla.runtime import weights

# A tensor's place among a step's arguments, and one of its dimensions.
Dimension = tuple[str, int]


class Request(NamedTuple):
    """One call of a step."""

    step: Callable[..., Any]
    args: tuple[Any, ...]
    # The model's keywords. With `key`, their shapes settle those of all the `args`.
    inputs: dict[str, Any]
    # The size of each axis that may have padding.
    padded: dict[Axis, int]
    # None for inputs of any shape, which the `new_shapes` option decides on. Others always compile.
    key: Hashable | None = ()
    # Whether the caller runs the step again for as long as its last result is true.
    repeats: bool = False
    # Whether one trace can serve several sizes. A scan's code depends on its length.
    shares_traces: bool = True


class _Route(NamedTuple):
    """The traced step that serves one set of shapes."""

    step: Callable[..., Any]
    entry: Entry
    sizes: dict[Dimension, int]
    symbolic: frozenset[Dimension]

    def suits(self, sizes: dict[Dimension, int]) -> bool:
        """Dynamo takes no symbol for a size of one."""
        return all(n > 1 if d in self.symbolic else n == self.sizes[d] for d, n in sizes.items())


# For a trace: the call, and the dimensions to make symbols, or None for those that are padded.
_current: ContextVar[tuple[Request, Evidence, frozenset[Dimension] | None]] = ContextVar("current")


class Programs:
    """A step's first shape is traced statically, which is quickest. Later ones share a trace.

    Left to itself Dynamo would send the first shape to that symbolic graph too, where XLA would
    compile it again. So each trace has an Entry of its own, and each shape stays with one.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        exact = {**settings.given, "new_shapes": "compile", "buckets": None}
        self.exact = Settings(settings.fullgraph, False, exact, settings.snapshot)
        self._routes: BoundedTable[Hashable, _Route] = BoundedTable()
        self._entries: BoundedTable[Hashable, Entry] = BoundedTable()
        self._evidence: BoundedTable[Hashable, Evidence] = BoundedTable()
        # For a recurrent model, why its prompts cannot be padded, or None.
        self.padding_trials: BoundedTable[Hashable, str | None] = BoundedTable()

    def evidence(self, model: Any) -> Evidence:
        parts = foreign_parts(model)
        if parts and not dynamo.traces_every_frame():
            return Evidence((), True, dict.fromkeys(Axis, "Dynamo is set not to trace it"))
        layers = (n for n, kind in parts if getattr(kind, "__module__", "").startswith("torch."))
        return self._evidence.obtain(parts, lambda: Evidence(tuple(layers), bool(parts)))

    def run(self, request: Request, evidence: Evidence) -> Any:
        """Raises Unproved, with nothing run, if the model might see the request's padding."""
        step, symbolic = request.step, None
        settings = self.settings if request.key is None else self.exact
        if is_proving := evidence.needs_proof and bool(request.padded):
            key = step, evidence, frozenset(request.padded), request.key is None
            entry = self._entries.obtain(key, lambda: _entry(request, _whole(settings), _proved))
        elif request.key is None:
            symbolic = frozenset[Dimension]()
            entry = self._entries.obtain(step, lambda: _entry(request, settings, _recognised))
        else:
            leaves = pytree.tree_leaves(request.inputs)
            shapes = tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor))
            route = self._routes.obtain((step, shapes, request.key), lambda: self._route(request))
            entry, symbolic = route.entry, route.symbolic
        token = _current.set((request, evidence, symbolic))
        try:
            return entry(*request.args)
        except dynamo.TRACING_ERRORS as error:
            if not is_proving:
                raise
            evidence.has_effects = True
            reason = f"Dynamo cannot trace it in one graph ({summary(error)})"
            evidence.shown |= dict.fromkeys(request.padded, reason)
            raise Unproved from None
        finally:
            _current.reset(token)

    def _route(self, request: Request) -> _Route:
        sizes = {(path, d): n for path, x in _tensors(request.args) for d, n in enumerate(x.shape)}
        routes = (route for _, route in self._routes.items())
        alike = [r for r in routes if r.step is request.step and r.sizes.keys() == sizes.keys()]
        if (known := next((route for route in alike if route.suits(sizes)), None)) is not None:
            return known._replace(sizes=sizes)
        changed = (d for route in alike for d, n in sizes.items() if route.sizes[d] != n > 1)
        is_static = self.settings.dynamic is False or not request.shares_traces
        symbolic = frozenset(() if is_static else changed)
        return _Route(request.step, _entry(request, self.exact, _recognised), sizes, symbolic)


def _whole(settings: Settings) -> Settings:
    """What runs after a graph break is out of a proof's sight."""
    whole = Settings(True, settings.dynamic, settings.given, settings.snapshot)
    object.__setattr__(whole, "options", settings.options)  # by which warm_up finds the graphs
    return whole


def _entry(request: Request, settings: Settings, check: Callable[..., Any]) -> Entry:
    return Entry(request.step, settings, Backend(check, partial(_purpose, check), _while_tracing))


def _purpose(check: Callable[..., Any]) -> Any:
    request, evidence, _ = _current.get()
    axes = sorted(axis.name for axis in request.padded) if check is _proved else None
    return "generate", request.repeats, evidence.needs_proof, evidence.foreign, axes


def _tensors(args: Any) -> Iterator[tuple[str, Tensor]]:
    leaves, _ = pytree.tree_flatten_with_path(args)
    return ((pytree.keystr(path), leaf) for path, leaf in leaves if isinstance(leaf, Tensor))


@contextmanager
def _while_tracing() -> Iterator[None]:
    request, evidence, symbolic = _current.get()
    marks = [
        (x, d)
        for path, x in _tensors(request.args)
        for d, size in enumerate(x.shape)
        if (size in request.padded.values() if symbolic is None else (path, d) in symbolic)
    ]
    with ExitStack() as stack:
        if evidence.needs_proof:  # or a counter would have each token traced again
            stack.enter_context(dynamo.config.patch(allow_unspec_int_on_nn_module=True))
        stack.enter_context(dynamo.symbolic_meanwhile(marks))
        yield


def _recognised(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> Linked:
    """Compiles a step that was traced at sizes of its own, if only transformers' code ran."""
    linked = _compiled(module, examples, options)
    is_whole = dynamo.is_whole_frame(module, _current.get()[0].step)
    return linked.within(_if_recognised, is_whole, all(map(is_library_code, dynamo.traced_code())))


def _if_recognised(run: Call, is_whole: bool, is_library: bool) -> Call:
    if is_library and (is_whole or not has_patches(_current.get()[0].args[0])):
        return run

    def run_unless_padded(*inputs: Any) -> Any:
        request, evidence, _ = _current.get()
        evidence.needs_proof = True
        if request.padded:
            raise Unproved
        return run(*inputs)

    return run_unless_padded


def _proved(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> Linked:
    """Compiles a step that was traced with a symbol for each padded size, if it sees none."""
    request, evidence, _ = _current.get()
    shown = _shown_in_python(request.padded)
    graphs: list[fx.Graph] = []

    def build(outline: Outline, **keywords: Any) -> Any:
        graphs.append(outline.graph)
        return build_graph(outline, **keywords)

    linked = _compiled(module, examples, options, builder=build)
    if not graphs:
        shown = dict.fromkeys(request.padded, "torch cannot trace it to aten ops")
    sizes = dynamo.symbolic_sizes()
    for graph in graphs[:1]:
        masks = _masks(graph, examples, request.inputs)
        for node, symbols in sizes_seen(graph, masks, evidence.foreign):
            for axis in _axes(request.padded, map(sizes.get, symbols)):
                shown.setdefault(axis, f"{op_name(node.target)} at {where(node)} would see it")
    return linked.within(_refusing, shown) if shown else linked


def _refusing(run: Call, shown: dict[Axis, str]) -> Call:
    evidence = _current.get()[1]

    def refuse(*inputs: Any) -> Any:
        evidence.shown |= shown
        raise Unproved

    return refuse


def _shown_in_python(padded: dict[Axis, int]) -> dict[Axis, str]:
    sizes = dynamo.symbolic_sizes()
    fixed = set(padded.values()) - {n for symbol, n in sizes.items() if dynamo.is_open(symbol)}
    shown = dict.fromkeys(_axes(padded, fixed), "its code depends on the size")
    for symbols, file in dynamo.size_tests():
        if not is_transformers_file(file):
            axes = _axes(padded, map(sizes.get, symbols))
            shown |= dict.fromkeys(axes, f"{file} tests the size")
    if (kept := dynamo.side_effects(_transformers.is_scratch)) is not None:
        axes = _axes(padded, map(sizes.get, kept)) | (padded.keys() & {Axis.ROWS, Axis.TOKENS})
        shown |= dict.fromkeys(axes, "its Python code keeps values from the call")
    return shown


def _axes(padded: dict[Axis, int], sizes: Any) -> set[Axis]:
    """A size that two axes share stands for both."""
    sizes = set(sizes)
    return {axis for axis, size in padded.items() if size in sizes}


def _masks(graph: fx.Graph, examples: Sequence[Any], inputs: dict[str, Any]) -> list[fx.Node]:
    """Matched among the int64 inputs, since a quantized weight becomes several inputs."""
    masks = {id(value) for name, value in inputs.items() if name.endswith("attention_mask")}
    given = (x for x in examples if getattr(x, "dtype", None) == torch.int64)
    taken = (n for n in placeholders(graph) if getattr(spec_of(n), "dtype", None) == torch.int64)
    return [node for node, x in zip(taken, given, strict=False) if id(x) in masks]


def _compiled(
    module: fx.GraphModule, examples: Sequence[Any], options: Options, **more: Any
) -> Linked:
    request = _current.get()[0]
    is_whole = dynamo.is_whole_frame(module, request.step)
    has_effects = dynamo.side_effects(_transformers.is_scratch) is not None
    # Otherwise the caller's own loop does the repeating, and Python runs for each token.
    repeats = request.repeats and is_whole and not has_effects
    contract = Contract(disposable_state=True, repeats=repeats)
    linked = compile_dynamo_graph(module, examples, options, contract, **more)
    return linked.within(_as_step, is_whole, has_effects)


def _as_step(run: Call, is_whole: bool, has_effects: bool) -> Call:
    evidence = _current.get()[1]
    evidence.has_effects |= has_effects and evidence.needs_proof
    return run if is_whole else partial(_run_and_fetch, run)


def _run_and_fetch(run: Callable[..., Any], *inputs: Any) -> Any:
    """PyTorch goes on from here, and may read the cache."""
    results = run(*inputs)
    weights.fetch(*inputs)
    return results
