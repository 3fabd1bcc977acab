"""Runs AOTAutograd over a Dynamo graph, or takes its result from the disk cache."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.cache.folder import DiskCache, cache_key, tracing_switches
from torch2xla.cache.key import key_for
from torch2xla.graph import serialize
from torch2xla.graph.capture import capture
from torch2xla.graph.effects import is_effect
from torch2xla.graph.ops import all_nodes, origins, placeholders, written_inputs
from torch2xla.graph.spec import describe
from torch2xla.runtime.overlap import OverlapCheck, eager_on_overlap, share_storage
from torch2xla.tracing.checkpointing import save_random_draws
from torch2xla.tracing.whole_ops import keep_ops_whole

# Takes a captured graph. What it returns takes the graph's inputs as one list.
Build = Callable[[fx.Graph], Callable[[list[Any]], Any]]

# A graph that comes out of the cache learns here how this compile wants it built.
_build: ContextVar[Build] = ContextVar("build")
# Stored in place of a graph that cannot run without AOTAutograd's wrappers.
_NEEDS_WRAPPERS = b""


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
    writes = False

    def build_and_note(graph: fx.Graph) -> Callable[[list[Any]], Any]:
        nonlocal writes
        writes = writes or bool(written_inputs(graph))
        return build(graph)

    compile_ = _for_inference if _is_plain_inference(example_inputs) else _with_wrappers
    compiled = compile_(module, example_inputs, build_and_note, disk)
    return eager_on_overlap(compiled, module) if writes and not strict else compiled


def _trace(module: fx.GraphModule, inputs: Sequence[Any], **compilers: Any) -> Callable[..., Any]:
    # No decompositions here: fallbacks, dispatch modes and messages all see the user's own ops.
    aot = _torch.aot_autograd(
        **compilers, partition_fn=_partition, keep_inference_input_mutations=True
    )
    return aot(module, inputs)


def _is_plain_inference(inputs: Sequence[Any]) -> bool:
    return not (
        any(type(value) not in (torch.Tensor, torch.nn.Parameter) for value in inputs)
        or (torch.is_grad_enabled() and any(value.requires_grad for value in inputs))
        or any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        or share_storage(inputs)
    )


def _for_inference(
    module: fx.GraphModule, inputs: Sequence[Any], build: Build, disk: DiskCache | None
) -> Callable[..., Any]:
    """Most such graphs need none of AOTAutograd's wrappers, nor its cache, whose key is slow."""
    fakes = [node.meta.get("example_value") for node in placeholders(module.graph)]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    key = key_for(f"inference {modes}", module, fakes)
    stored = disk.load(key) if disk and key else None
    if key is None or stored == _NEEDS_WRAPPERS:
        return _with_wrappers(module, inputs, build, disk)
    bare = AtenGraph(serialize.loads(stored), build) if stored else None

    def compiler(aten_module: fx.GraphModule, _: Any, is_inference: bool = False) -> AtenGraph:
        nonlocal bare
        graph = AtenGraph(capture(aten_module), build)
        if is_inference and _torch.adds_nothing_at_run_time(len(inputs), graph.graph):
            bare = graph
        return graph

    if bare is None:
        inference = partial(compiler, is_inference=True)
        wrapped = _trace(module, inputs, fw_compiler=compiler, inference_compiler=inference)
        if disk:
            disk.store(key, serialize.dumps(bare.graph) if bare else _NEEDS_WRAPPERS)
        if bare is None:
            return wrapped
    run = bare
    return lambda *args: run(list(args))


def _with_wrappers(
    module: fx.GraphModule, inputs: Sequence[Any], build: Build, disk: DiskCache | None
) -> Callable[..., Any]:
    caching: Any = nullcontext()
    has_effects = False

    def compiler(aten_module: fx.GraphModule, _: Any) -> AtenGraph:
        nonlocal has_effects
        has_effects = has_effects or any(map(is_effect, aten_module.graph.nodes))
        return AtenGraph(capture(aten_module), build)

    forward: Any = compiler
    # Inputs that share memory are traced differently, and torch's key does not tell them apart.
    if disk and all(map(_is_cacheable, all_nodes(module))) and not share_storage(inputs):
        caching = _cached_in(disk, module)
        forward = _torch.SerializableAOTDispatchCompiler(AtenGraph, compiler)
    token = _build.set(build)
    try:
        with caching as folder:
            compiled = _trace(module, inputs, fw_compiler=forward, bw_compiler=compiler)
            if folder and has_effects:  # after a hit, torch would not pass the effects' tokens
                shutil.rmtree(folder)
    finally:
        _build.reset(token)
    return compiled


@contextmanager
def _cached_in(disk: DiskCache, module: fx.GraphModule) -> Iterator[Path | None]:
    """Our key picks an entry, and torch's own key then picks among the few results in it."""
    # torch's key leaves out what our messages quote, and some of the switches.
    inputs = [describe(node.meta.get("example_value")) for node in placeholders(module.graph)]
    key = cache_key(module.code, inputs, tracing_switches(), origins(module))
    with disk.folder(key) as folder, _torch.aot_cache(folder, key) if folder else nullcontext():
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
