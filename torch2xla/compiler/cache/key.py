"""The one key: what a graph means, wherever its code lies, and all else that counts."""

from __future__ import annotations

import hashlib
import platform
from collections.abc import Callable, Collection, Iterable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jaxlib
import torch
import torch.backends.opt_einsum
from torch import Tensor, fx

from torch2xla._compat import _torch
from torch2xla._compat._torch import aot
from torch2xla.compiler.cache.coverage import (
    PACKAGE,
    Uncovered,
    is_quantized,
    is_users_op,
    literal,
    name_of,
)
from torch2xla.compiler.cache.reach import reached, replaced, rules_of
from torch2xla.graph.capture import module_path, stack_trace
from torch2xla.graph.facts import body_of, facts
from torch2xla.graph.spec import describe
from torch2xla.kernels import library

# For a node: its stack trace, the control-flow body that it holds, and what else it means.
Reader = Callable[[fx.Node], tuple[str | None, fx.Graph | None, Any]]


class Key(NamedTuple):
    digest: str
    # The graph's stack traces, for messages. An entry knows them only by their positions.
    lines: tuple[str, ...] = ()

    def joined(self, *parts: Any) -> Key:
        """The key of something that also depends on these, as far as their reprs tell."""
        return self._replace(digest=hashlib.sha256(repr((self.digest, parts)).encode()).hexdigest())


def base_key(lines: tuple[str, ...] = ()) -> Key:
    return Key(_installation(), lines).joined(torch.get_default_dtype(), replaced())


def lines_of(graph: fx.Graph) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (facts(n).origin.stack_trace for n in graph.nodes))))


def captured_key(graph: fx.Graph) -> Key | None:
    """None if the graph has ops of the user's that have no converter."""

    def read(node: fx.Node) -> Any:
        known, values = facts(node), None
        if isinstance(known.constant, Tensor):
            with _torch.neutral_dispatch():
                values = known.constant.tolist()
        op, line, path = known.origin
        return line, body_of(node), (known.spec, known.role, known.first_saved, op, path, values)

    return _key(graph, read)


def trace_key(graph: fx.Graph) -> Key | None:
    """For a Dynamo graph. None unless it is known to cover all the code that tracing would run."""

    def read(node: fx.Node) -> Any:
        value, body = node.meta.get("example_value"), None
        meaning: Any = module_path(node)
        # Tracing a changing float can make Dynamo start again, which a hit would skip.
        if node.op == "call_module" or isinstance(value, torch.SymFloat):
            raise Uncovered
        if node.op == "get_attr":
            held = getattr(node.graph.owning_module, str(node.target), None)
            if not isinstance(held, fx.GraphModule) or "_checkpoint_context_fn" in held.meta:
                raise Uncovered
            body = held.graph
        elif node.op == "placeholder" and isinstance(value, Tensor):
            meaning = _tensor_meaning(value)
        elif node.op == "placeholder":
            meaning = describe(value)
        elif is_users_op(node.target):
            # Its derivative is the user's code, and so is what gives its results' shapes.
            results = _torch.pytree.tree_leaves(value)
            if any(getattr(result, "requires_grad", False) for result in results):
                raise Uncovered
            meaning = meaning, describe(value)
        return stack_trace(node), body, meaning

    if _torch.saved_tensor_hooks_active() or aot.has_users_kernels():
        return None
    key, subclasses = _key(graph, read), calls_key(_subclasses(graph))
    return key.joined(tracing_switches(), subclasses.digest) if key and subclasses else None


def _tensor_meaning(value: Any) -> Any:
    meaning = describe(value), value.requires_grad, value.is_conj(), value.is_neg()
    if not hasattr(value, "__tensor_flatten__"):
        return meaning
    names, state = value.__tensor_flatten__()
    if not is_quantized(value) or " at 0x" in repr(state):
        raise Uncovered
    parts = [(name, _tensor_meaning(getattr(value, name))) for name in names]
    return meaning, name_of(type(value)), state, parts


def _subclasses(graph: fx.Graph) -> list[type]:
    """Their own code runs while the graph is traced."""
    values = [node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")]
    found = []
    for value in values:  # which grows meanwhile
        if is_quantized(value):
            found.append(type(value))
            values += (getattr(value, name) for name in value.__tensor_flatten__()[0])  # type: ignore[union-attr]
    return list(dict.fromkeys(found))


def calls_in(module: fx.GraphModule) -> list[Any]:
    """The functions of a Dynamo graph, the names of its methods, and its tensor subclasses."""
    nodes = (node for part in _torch.graph_modules(module) for node in part.graph.nodes)
    called = dict.fromkeys(node.target for node in nodes if node.op.startswith("call"))
    return [*called, *_subclasses(module.graph)]


class Calls(NamedTuple):
    """The part of `trace_key` that can change while the graph stays the same."""

    digest: str
    # The digest is the same only in a process that has imported these.
    imports: frozenset[str]


def calls_key(calls: Collection[Any]) -> Calls | None:
    if _torch.saved_tensor_hooks_active() or aot.has_users_kernels():
        return None
    imports: set[str] = set()
    try:
        key = base_key().joined(list(map(name_of, calls)), _reached_by(calls, imports))
    except Uncovered:
        return None
    return Calls(key.digest, frozenset(imports))


def _reached_by(calls: Iterable[Any], imports: set[str]) -> list[str]:
    called = [getattr(Tensor, call) if isinstance(call, str) else call for call in calls]
    called += [
        f for c in called if isinstance(c, type) and issubclass(c, Tensor) for f in rules_of(c)
    ]
    return reached((f for f in called if isinstance(f, FunctionType)), imports)


def _key(graph: fx.Graph, read: Reader) -> Key | None:
    lines: dict[str, int] = {}
    calls = set()

    def rows(graph: fx.Graph) -> list[Any]:
        positions = {node: [i] for i, node in enumerate(graph.nodes)}

        def argument(value: Any) -> Any:
            return ("node", positions[value]) if isinstance(value, fx.Node) else literal(value)

        found = []
        for node in graph.nodes:
            line, body, meaning = read(node)
            place = line and lines.setdefault(line, len(lines))
            call = fx.node.map_aggregate((node.args, node.kwargs), argument)
            target = name_of(node.target) if node.op.startswith("call") else node.op
            if node.op == "call_method" or isinstance(node.target, FunctionType):
                calls.add(node.target)
            found.append((target, call, meaning, place, body and rows(body)))
        return found

    try:
        meaning = rows(graph), _reached_by(calls, set())
    except Uncovered:
        return None
    return base_key(tuple(lines)).joined(meaning)


def tracing_switches() -> list[Any]:
    """The global settings that decide which aten ops a call becomes."""
    cuda, einsum = torch.backends.cuda, torch.backends.opt_einsum
    return [
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        *(cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        *(torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
        *(torch.are_deterministic_algorithms_enabled(), einsum.enabled, einsum.strategy),
        *aot.settings(),
        # These two take part in the choice of an attention kernel.
        torch.cuda.is_initialized()
        and (torch.backends.cudnn.version(), torch.cuda.get_device_capability()),
    ]


@cache
def library_key() -> Key:
    """Of the kernels' library. It leaves out the compiler, which a later process may not have."""
    sources = [Path(library.__file__), *library.SOURCES.glob("*.h"), *library.SOURCES.glob("*.cc")]
    # Code runs on any number of cores, and an image is seldom built with as many as it gets.
    features = torch.cpu.get_capabilities().items()
    processor = sorted((name, value) for name, value in features if not name.startswith("num_"))
    return Key(_digest(sources)).joined(jaxlib.__version__, processor, platform.libc_ver())


@cache
def _installation() -> str:
    # rglob does not follow the link that `converters` is in a checkout.
    source = _digest({*PACKAGE.rglob("*.py"), *Path(PACKAGE, "converters").rglob("*.py")})
    # torch packs 4-bit weights for the kernels that it has chosen.
    versions = torch.__version__, jax.__version__, torch.backends.cpu.get_cpu_capability()
    return library_key().joined(source, versions).digest


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(paths)))).hexdigest()
