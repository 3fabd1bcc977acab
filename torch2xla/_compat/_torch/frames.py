"""Dynamo's account of one traced frame, and what it takes to hand such a frame back to it.

All of this needs torch 2.14. A *source* is Dynamo's expression for one value that it read.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch._dynamo import (
    config,
    convert_frame,
    guards,
    output_graph,
    pgo,
    source,
    trace_rules,
    types,
    utils,
)
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._guards import ChainedSource, Guard, GuardsSet, Source
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental import symbolic_shapes
from torch.utils import _device
from torch.utils._ordered_set import OrderedSet

__all__ = ["Source"]

DYNAMO_FOLDER = torch._dynamo.__path__[0]
# Dynamo goes into this code by itself, and not because the user's code names it.
DYNAMOS_OWN_CODE = (DYNAMO_FOLDER, torch._functorch.autograd_function.__file__)
_ROOTS = ("LocalSource", "GlobalSource", "ImportSource", "TorchFunctionModeStackSource")
# These stand for objects that Dynamo takes as they are, with no look at what is in them.
_TRUSTED = ("NNModuleSource", "OptimizerSource", "FSDPNNModuleSource")
_annotation = getattr(torch.fx.traceback, "_get_current_annotation", lambda: None)
_MARKS = tuple(f"_dynamo_{kind}_indices" for kind in ("dynamic", "static", "unbacked"))


class Check(NamedTuple):
    """One of Dynamo's guards, less the value that it expects."""

    kind: str
    source: Source
    keywords: dict[str, Any]


class Guards(NamedTuple):
    checks: list[Check]
    # Python expressions on symbolic sizes.
    conditions: list[str]
    # For each tensor, its sizes and strides, with None for those that are symbolic.
    layouts: dict[Source, Any]
    # The dicts whose order counts.
    ordered: set[Source]


class Trace:
    """Taken just before Dynamo builds a frame's guards, since it clears much of this afterwards."""

    def __init__(self, output: Any, is_kept: Callable[[Any], bool]) -> None:
        self._guards = sorted(filter(is_kept, output.guards), key=Guard.sort_key)
        self._layouts = dict(output.input_source_to_sizes_strides)
        self._ordered = set(output.guard_on_key_order)
        self._read = [s for tracer in output.tracers for s in tracer.traced_sources]
        self._is_kept = is_kept
        self.code: list[CodeType] = list({id(part): part for part in output.traced_code}.values())
        self.installed = {name: output.global_scope[name] for name in output.installed_globals}
        self.imported: dict[str, str] = dict(output.import_sources)
        fakes = output.shape_env.tracked_fakes
        self.symbolic = [f.source for f in fakes if isinstance(f.fake, torch.SymInt)]
        self.is_specialized = bool(output.shape_env.specializations)
        self.has_inlined_subclass: bool = output.torch_function_subclass_inlined

    def read(self) -> list[Source]:
        """Whether it is guarded or not. It leaves out Dynamo's constants, and a frame's cells,
        whose contents have sources as locals.
        """
        others = source.LocalCellSource, source.ConstantSource
        named = (s for s in self._read if not isinstance(_root(s), others))
        return list(filter(self._is_kept, named))

    def guards(self) -> Guards:
        """Once they are built."""
        checks, conditions = [], list[str]()
        for guard in self._guards:
            function, kind = guard.inner_create_fn(), guard.create_fn_name()
            keywords = dict(getattr(guard.create_fn, "keywords", {}))
            if kind == "TENSOR_MATCH":
                keywords.pop("value", None)
            elif kind == "SHAPE_ENV":
                conditions += guard.code_list or []
            is_plain = function is getattr(guards.GuardBuilder, kind, None)
            is_plain &= not getattr(guard.create_fn, "args", ())
            checks.append(
                Check(kind if is_plain else repr(function), guard.originating_source, keywords)
            )
        layouts = {
            check.source: {
                name: list(guards.convert_to_concrete_values(self._layouts[check.source][name]))
                for name in ("size", "stride")
            }
            for check in checks
            if check.kind == "TENSOR_MATCH" and check.source in self._layouts
        }
        return Guards(checks, conditions, layouts, self._ordered)


def steps_to(value: Source) -> Iterator[Source]:
    """The source, then the one that it is read from, and so on."""
    yield value
    while isinstance(value, ChainedSource):
        yield (value := value.base)


def _root(value: Source) -> Source:
    return list(steps_to(value))[-1]


def base_of(value: Source) -> Source | None:
    return value.base if isinstance(value, ChainedSource) else None


def is_readable(value: Source) -> bool:
    kind = type(value).__name__
    return kind not in _TRUSTED if isinstance(value, ChainedSource) else kind in _ROOTS


def is_never_guarded(value: Source) -> bool:
    """Dynamo takes it that these do not change while a process runs."""
    return any(isinstance(step, source.SkipGuardSource) for step in steps_to(value))


def global_name(value: Source) -> str | None:
    return value.global_name if isinstance(value, source.GlobalSource) else None


def attribute(base: Source, *names: str) -> Source:
    for name in names:
        base = source.AttrSource(base, name)
    return base


def class_of(base: Source) -> Source:
    return source.TypeSource(base)


def scope_for(frame: Any, more_globals: Mapping[str, Any]) -> dict[str, Any]:
    """The namespace of sources and of conditions on sizes."""
    names = {"L": dict(frame.f_locals), "G": {**frame.f_globals, **more_globals}}
    return {**symbolic_shapes.SYMPY_INTERP, **guards._get_closure_vars(), **names}


def read(value: Source, base: Any, scope: dict[str, Any]) -> Any:
    """Evaluates one step, as Dynamo's guards do. `base` is the value of the step before."""
    return eval(_compiled(value._name_template), scope, {"base": base})


@cache
def _compiled(template: str) -> CodeType:
    return compile(template.format("base"), "<source>", "eval")


def tensor_facts(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What Dynamo's guard on a tensor compares besides its layout."""
    marks = [sorted(getattr(tensor, name, ())) for name in _MARKS]
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    return tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf, keys, marks


def thread_state() -> list[Any]:
    """What Dynamo guards for every frame, and its own settings."""
    settings = (config, torch.compiler.config, shapes_config)
    switches = json.loads(str(torch._C._dynamo.guards.GlobalStateGuard().__getstate__()))
    # An image is seldom built with as many cores as it gets. Code that asks has its answer probed.
    switches.pop("num_threads", None)
    return [
        sorted(map(str, switches.items())),
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        _device.CURRENT_DEVICE,
        list(map(type, utils.get_torch_function_mode_stack())),
        _annotation(),
        [
            (name, value)
            for module in settings
            for name, value in module.get_config_copy().items()  # type: ignore[attr-defined]
            if not name.endswith(("recompile_limit", "size_limit", "_dir", "dir_root"))
        ],
    ]


def is_skipped(frame: Any) -> bool:
    """Whether Dynamo leaves the frame to Python without a trace."""
    return trace_rules.check(frame.f_code, frame=frame) or not convert_frame.has_tensor_in_frame(
        frame
    )


def times_traced(frame_state: dict[str, Any]) -> int:
    return convert_frame.FRAME_COMPILE_COUNTER.get(frame_state.get("_id", -1), 0)


def _sizes_seen(frame: Any) -> dict[str, Any]:
    return pgo.get_code_state()[pgo.CodeId.make(frame.f_code, frame.closure)].automatic_dynamic


def sizes_learnt(frame: Any) -> dict[str, Any]:
    """What Dynamo has seen of the frame's sizes, by which it later makes some of them symbols."""
    return dict(_sizes_seen(frame))


def teach_sizes(frame: Any, learnt: Mapping[str, Any]) -> None:
    if config.automatic_dynamic_shapes:
        seen = _sizes_seen(frame)
        for name, entry in learnt.items():
            seen[name] |= entry


def graph_name(module: torch.fx.GraphModule) -> str:
    """The global under which the frame's new bytecode finds the graph."""
    return module.meta["backend_id"]


def input_sources(module: torch.fx.GraphModule) -> list[Source]:
    inputs: Any = module.graph.find_nodes(op="placeholder")
    return [node._dynamo_source for node in inputs]


def as_graph_global(run: Callable[..., Any], has_inlined_subclass: bool) -> Callable[..., Any]:
    def without_subclasses(*args: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return run(*args)

    return torch.compiler.disable(without_subclasses if has_inlined_subclass else run)


class Resumption(NamedTuple):
    """The rest of a function after a graph break, by the arguments that Dynamo makes it from."""

    line: int
    key: tuple[Any, ...]

    def as_global(self, frame: Any) -> Callable[..., Any]:
        whole = resumed(frame.f_code)[0]
        code = ContinueExecutionCache.lookup(whole, self.line, 0, *self.key)
        if code.co_freevars:
            return partial(FunctionType, code, frame.f_globals, None, None)
        return FunctionType(code, frame.f_globals)


def resumed(code: CodeType) -> tuple[CodeType, Resumption | None]:
    """The user's own function, and which rest of it this code is."""
    if (origin := ContinueExecutionCache.generated_code_metadata.get(code)) is None:
        return code, None
    made = ContinueExecutionCache.cache[origin.code]
    key = next(key for key, rest in made.items() if rest is code)
    return origin.code, Resumption(code.co_firstlineno, key)


def resumed_by(value: Any) -> tuple[CodeType, Resumption | None] | None:
    """The same for a global that Dynamo has installed: such a function, or one that makes it."""
    if type(value) is not FunctionType:
        return None
    held = [value.__code__, *(cell.cell_contents for cell in value.__closure__ or ())]
    found = (resumed(code) for code in held if type(code) is CodeType)
    return next((pair for pair in found if pair[1]), None)


def install(
    frame: Any,
    frame_state: dict[str, Any],
    code: CodeType,
    stored: Guards,
    new_globals: Mapping[str, Any],
) -> Any:
    """What Dynamo's callback gives for a compiled frame. The guards expect the values of now."""
    cleanups = [utils.CleanupHook.create(frame.f_globals, *pair) for pair in new_globals.items()]
    utils.CleanupManager.instance[code] = cleanups
    utils.orig_code_map[code] = frame.f_code
    convert_frame.input_codes.add(frame.f_code)
    convert_frame.output_codes.add(code)
    compile_id = convert_frame.get_compile_id(frame_state)
    manager = _guard_manager(frame, stored)
    name = f"Torch-Compiled Region: {compile_id}"
    return types.wrap_guarded_code(types.GuardedCode(code, manager, compile_id, name))


def _guard_manager(frame: Any, stored: Guards) -> Any:
    known = {
        "local_scope": dict(frame.f_locals),
        "global_scope": frame.f_globals,
        "torch_function_mode_stack": utils.get_torch_function_mode_stack(),
        "guard_on_key_order": stored.ordered,
        "input_source_to_sizes_strides": stored.layouts,
        "dual_level": torch.autograd.forward_ad._current_level,
        "functorch_layers": [],
        "current_device": _device.CURRENT_DEVICE,
        "global_state_guard": torch._C._dynamo.guards.GlobalStateGuard(),
        "_guards": GuardsSet(OrderedSet(_guards_of(stored.checks))),
        "_aotautograd_guards": [],
        "skip_guards_check": True,
    }
    output: Any = output_graph.OutputGraphCommon(output_graph.OutputGraphGuardsState(**known))
    output.fx_annotation = _annotation()
    conditions = symbolic_shapes._ShapeGuardsHelper(stored.conditions)
    sizes = guards.ShapeCodeParts(conditions, conditions, None, True, [])
    return guards.CheckFunctionManager(frame.f_code, output, shape_code_parts=sizes).guard_manager


def _guards_of(checks: Iterable[Check]) -> Sequence[Guard]:
    return [
        Guard(check.source, partial(getattr(guards.GuardBuilder, check.kind), **check.keywords))
        for check in checks
    ]
