"""The one key: what a graph means, wherever its code lies, and all else that counts."""

from __future__ import annotations

import hashlib
import platform
from collections.abc import Callable, Iterable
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
from torch2xla.compiler.cache.coverage import PACKAGE, Uncovered, literal, name_of
from torch2xla.compiler.cache.reach import reached, replaced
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
    """None if the graph has ops of the user's."""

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
            if hasattr(value, "__tensor_flatten__"):  # a subclass, whose own code would run
                raise Uncovered
            meaning = describe(value), value.requires_grad, value.is_conj(), value.is_neg()
        elif node.op == "placeholder":
            meaning = describe(value)
        return stack_trace(node), body, meaning

    if _torch.saved_tensor_hooks_active() or aot.has_users_kernels():
        return None
    key = _key(graph, read)
    return key and key.joined(tracing_switches())


def _key(graph: fx.Graph, read: Reader) -> Key | None:
    lines: dict[str, int] = {}
    functions = set()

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
            is_method = node.op == "call_method"
            called = getattr(Tensor, str(node.target)) if is_method else node.target
            if isinstance(called, FunctionType):
                functions.add(called)
            found.append((target, call, meaning, place, body and rows(body)))
        return found

    try:
        meaning = rows(graph), reached(functions)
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
