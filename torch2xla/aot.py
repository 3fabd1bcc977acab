"""Runs AOTAutograd over a Dynamo graph, or takes its result from the disk cache."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import fx

from torch2xla import _torch
from torch2xla._torch.aot_cache import aot_cache
from torch2xla.graph import serialize
from torch2xla.graph.capture import capture
from torch2xla.graph.checkpointing import save_random_draws
from torch2xla.graph.effects import is_effect
from torch2xla.graph.ops import all_nodes, origins, placeholders
from torch2xla.graph.spec import describe
from torch2xla.graph.whole_ops import keep_ops_whole
from torch2xla.overlap import OverlapCheck, eager_on_overlap, share_storage
from torch2xla.runtime.cache import DiskCache, cache_key, tracing_switches

# Takes a captured graph. What it returns takes the graph's inputs as one list.
Build = Callable[[fx.Graph], Callable[[list[Any]], Any]]

# A graph that comes out of the cache learns here how this compile wants it built.
_build: ContextVar[Build] = ContextVar("build")


class AtenGraph(_torch.OutputCode):
    """A forward or backward graph, in the form that AOTAutograd can keep in its cache."""

    def __init__(self, graph: fx.Graph, build: Build) -> None:
        self._boxed_call = True
        self.graph, self.run = graph, build(graph)
        self._overlap_check = OverlapCheck(graph)

    def __call__(self, inputs: Any) -> Any:
        if self._overlap_check.written:
            self._overlap_check(inputs)
        return self.run(inputs)

    def __copy__(self) -> AtenGraph:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (serialize.dumps(self.graph),)

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        pass


def _restore(data: bytes) -> AtenGraph:
    return AtenGraph(serialize.loads(data), _build.get())


def to_aten(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    build: Build,
    disk: DiskCache | None,
    strict: bool = False,
) -> Callable[..., Any]:
    """The Dynamo graph as a differentiable callable that runs what `build` makes."""
    keep_ops_whole(module)
    caching: Any = nullcontext()
    writes = has_effects = False

    def build_and_note(graph: fx.Graph) -> Callable[[list[Any]], Any]:
        nonlocal writes
        writes = writes or bool(OverlapCheck(graph).written)
        return build(graph)

    def compiler(aten_module: fx.GraphModule, _: Any) -> AtenGraph:
        nonlocal has_effects
        has_effects = has_effects or any(map(is_effect, aten_module.graph.nodes))
        return AtenGraph(capture(aten_module), build_and_note)

    forward: Any = compiler
    # Inputs that share memory are traced differently, and torch's key does not tell them apart.
    if disk and all(map(_is_cacheable, all_nodes(module))) and not share_storage(example_inputs):
        caching = _cached_in(disk, module)
        forward = _torch.SerializableAOTDispatchCompiler(AtenGraph, compiler)
    # No decompositions here: fallbacks, dispatch modes and messages all see the user's own ops.
    aot = _torch.aot_autograd(
        fw_compiler=forward,
        bw_compiler=compiler,
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    token = _build.set(build_and_note)
    try:
        with caching as folder:
            compiled = aot(module, example_inputs)
            if folder and has_effects:  # after a hit, torch would not pass the effects' tokens
                shutil.rmtree(folder)
    finally:
        _build.reset(token)
    return eager_on_overlap(compiled, module) if writes and not strict else compiled


@contextmanager
def _cached_in(disk: DiskCache, module: fx.GraphModule) -> Iterator[Path | None]:
    """Our key picks an entry, and torch's own key then picks among the few results in it."""
    # torch's key leaves out what our messages quote, and some of the switches.
    inputs = [describe(node.meta.get("example_value")) for node in placeholders(module.graph)]
    key = cache_key(module.code, inputs, tracing_switches(), origins(module))
    with disk.folder(key) as folder, aot_cache(folder) if folder else nullcontext():
        yield folder


def _is_cacheable(node: fx.Node) -> bool:
    # Tracing a changing float can make Dynamo start again, which a hit would skip.
    is_float = isinstance(node.meta.get("example_value"), torch.SymFloat)
    return serialize.is_fixed_op(node.target) and not is_float


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    save_random_draws(joint)
    forward, backward = _torch.default_partition(joint, *args, **kwargs)
    # Only the backward graph reads the outputs from here on, so they can stay on a device.
    forward.graph.output_node().meta["first_saved"] = kwargs["num_fwd_outputs"]
    return forward, backward
