"""The private Dynamo and nn.Module names that `wrap` and `explain` need."""

from __future__ import annotations

import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

import sympy
import torch
from torch._dynamo import config, eval_frame, exc, utils
from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.guards import DeletedGuardManagerWrapper, GuardBuilder, install_guard
from torch._dynamo.hooks import Hooks
from torch._dynamo.source import AttrSource, RandomValueSource, TensorProperty
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import CleanupManager
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew, VariableTracker
from torch.distributions import Distribution
from torch.nn.modules import module as nn_module

from torch2xla._compat._torch import IS_BEFORE_2_14, frames

__all__ = ["CatchErrorsWrapper", "ConvertFrameReturn", "OptimizedModule", "compile_lock", "config"]

GLOBAL_HOOKS = (
    nn_module._global_forward_pre_hooks,
    nn_module._global_forward_hooks,
    nn_module._global_backward_pre_hooks,
    nn_module._global_backward_hooks,
)

# What Dynamo raises, with nothing run, for code that it cannot trace under fullgraph=True.
TRACING_ERRORS = (
    *(exc.Unsupported, exc.UserError, exc.TorchRuntimeError, exc.UncapturedHigherOrderOpError),
    *(exc.InternalTorchDynamoError, exc.FailOnRecompileLimitHit),
)

# Keeps our graphs from counting towards the limit of a user's own torch.compile of the same code.
_ISOLATED = (
    {"isolate_recompiles": True}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters
    else {}
)

# What each value of torch.compile's `dynamic` stands for.
SHAPE_SETTINGS: dict[bool | None, dict[str, Any]] = {
    None: {},
    True: {"assume_static_by_default": False},
    False: {"assume_static_by_default": True, "automatic_dynamic_shapes": False},
}


def dynamo_decorator(
    backend: Callable[..., Any],
    fullgraph: bool,
    make_callback: Callable[..., CatchErrorsWrapper],
) -> Callable[..., Any]:
    """What torch.compile applies, with our own callback for the frames that miss its cache."""
    with distribution_checks_off():
        context: Any = eval_frame.optimize(backend, nopython=fullgraph, **_ISOLATED)
    if isinstance(context, eval_frame.OptimizeContext):  # else Dynamo is switched off
        stock: Any = context.callback
        context.callback = make_callback(stock._torchdynamo_orig_backend, _Hooks())
        if IS_BEFORE_2_14:
            # The callback still refuses graph breaks. This flag only sets a switch for the whole
            # process, which racing threads leave on, and then no later graph break is compiled.
            context.fullgraph = False
    return context


_switching = threading.Lock()
# An entry for each thread that has the checks off.
_before: list[tuple[bool, Any]] = []


@contextmanager
def distribution_checks_off() -> Iterator[None]:
    """Each would break the graph, so torch.compile's first use switches them off for good."""
    patch = eval_frame.TorchPatcher.patch
    with _switching:
        _before.append(_before[0] if _before else (Distribution._validate_args, patch.cache_info()))
        Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        with _switching:
            were_on, uses = _before.pop()
            if were_on and not _before:
                Distribution.set_default_validate_args(True)
                if not uses.currsize:
                    patch.cache_clear()  # the user's own torch.compile still needs them off


class _Hooks(Hooks):
    """Drops the guards on those checks, which are on again by the time of the call.

    Dynamo asks for the filter just before it builds a frame's guards, which is the one time at
    which all of its trace can be seen.
    """

    # Whoever wants the trace puts a list here.
    traces: list[frames.Trace] | None = None

    @property
    def guard_filter_fn(self) -> Any:
        # A filter has the guards built twice, so only the frames that need one get it.
        traced = sys._getframe(1).f_locals.get("output_graph")
        if traced is not None and self.traces is not None:
            with suppress(AttributeError):  # a newer torch then has no records, and still runs
                self.traces.append(frames.Trace(traced, lambda guard: not _is_on_checks(guard)))
        if traced is not None and not any(map(_is_on_checks, traced.guards)):
            return None
        return lambda entries: [not _is_on_checks(entry.orig_guard) for entry in entries]

    @guard_filter_fn.setter
    def guard_filter_fn(self, _: Any) -> None:
        pass


def _is_on_checks(guard: Any) -> bool:
    return "_validate_args" in guard.name


def convert_unfiltered(callback: CatchErrorsWrapper, frame: Any, entry: Any, state: Any) -> Any:
    """Compiles a frame even if it is in one of the files that Dynamo skips."""
    return callback._torchdynamo_orig_backend(frame, entry, callback.hooks, state, skip=1)


def is_another_threads_trace(error: RuntimeError) -> bool:
    """torch 2.11 refuses to start a compiled call while any thread traces with FX."""
    tracing = torch.fx.Tracer.trace.__code__
    return (
        "using FX to symbolically trace" in str(error)
        and len(traceback.extract_tb(error.__traceback__)) == 2  # so nothing has run yet
        and not any(frame.f_code is tracing for frame, _ in traceback.walk_stack(None))
    )


@contextmanager
def symbolic_meanwhile(dimensions: list[tuple[torch.Tensor, int]]) -> Iterator[None]:
    """For a trace in this block. A mark that stayed would fail the guards of other graphs."""
    before = [(tensor, dict(vars(tensor))) for tensor, _ in dimensions]
    for tensor, dim in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    try:
        yield
    finally:
        for tensor, attributes in before:
            for name in vars(tensor).keys() - attributes.keys():
                if "_dynamo_" in name:
                    delattr(tensor, name)


def stance() -> str:
    return eval_frame._stance.stance


def traces_every_frame() -> bool:
    is_off = config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return not is_off and stance() in ("default", "fail_on_recompile")


def graph_count(code: CodeType) -> int:
    return len(eval_frame._debug_get_cache_entry_list(code))


def discard_graph(compiled_frame: Any) -> None:
    """Drops one compiled frame from its code's cache, as Dynamo does when a guarded object dies."""
    guard_manager = compiled_frame.guard_manager
    deleted = DeletedGuardManagerWrapper("its torch2xla wrapper was dropped")
    native: Any = torch._C._dynamo.eval_frame
    if hasattr(native, "_invalidate_cache_entry"):  # from torch 2.16
        native._invalidate_cache_entry(guard_manager, deleted)
    elif guard_manager.cache_entry is not None and guard_manager.extra_state is not None:
        guard_manager.extra_state.invalidate(guard_manager.cache_entry, deleted)
    # The graph itself is a global of the frame's module.
    if compiled_frame.code in CleanupManager.instance:
        CleanupManager.instance._remove_id(id(compiled_frame.code))


def skip_cleanup_at_exit() -> None:
    """Dynamo's cleanup of a graph raises if that outlives Dynamo's own globals."""
    CleanupManager.instance.clear()


def traced_code() -> list[CodeType]:
    """The code behind the graph that is being compiled: its frame's, then all that was inlined."""
    return utils.get_traced_code() or []


def is_whole_frame(module: torch.fx.GraphModule, function: Any) -> bool:
    """Whether the graph being compiled is all of the function, with no graph break."""
    reason: Any = module.compile_subgraph_reason
    return traced_code()[0].co_code == function.__code__.co_code and not reason.graph_break


def side_effects(is_harmless: Callable[[Any], bool]) -> set[sympy.Symbol] | None:
    """None if Python has nothing to do for the graph being compiled but return its results.

    Otherwise, the symbols in the sizes and numbers that it stores.
    """
    tracer: Any = InstructionTranslator.current_tx()
    effects, found, seen = tracer.output.side_effects, set[sympy.Symbol](), set[Any]()
    changed = [
        variable
        for variable in effects._get_modified_vars()
        if not isinstance(variable.mutation_type, (AttributeMutationNew, ValueMutationNew))
        and not is_harmless(vars(variable).get("value"))
    ]

    def note(variable: Any) -> None:
        if (proxy := vars(variable).get("proxy")) is not None:
            value = proxy.node.meta.get("example_value")
            numbers = value.shape if isinstance(value, torch.Tensor) else [value]
            found.update(*(n.node.expr.free_symbols for n in numbers if hasattr(n, "node")))
        if variable not in seen:
            seen.add(variable)
            VariableTracker.visit(note, effects.store_attr_mutations.get(variable))

    VariableTracker.visit(note, [changed, tracer.debug_locals])
    return found if changed or tracer.debug_locals or tracer.output.random_calls else None


def _shape_env() -> Any:
    return torch._guards.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def symbolic_sizes() -> dict[sympy.Symbol, int]:
    """The inputs' sizes that the graph being compiled was given symbols for, and their values."""
    env = _shape_env()
    return {
        symbol: int(env.backed_var_to_val[symbol])
        for symbol, sources in env.var_to_sources.items()
        if any(getattr(source, "prop", None) is TensorProperty.SIZE for source in sources)
    }


def is_open(symbol: sympy.Symbol) -> bool:
    """False once the trace has fixed it at its value."""
    return not _shape_env().replace(symbol).is_number


def size_tests() -> Iterator[tuple[set[sympy.Symbol], str]]:
    """The symbols that each guard so far is about, and the file that caused it."""
    env = _shape_env()
    for guard in env.guards:
        # To match two sizes is no test of either.
        is_match = isinstance(guard.expr, sympy.Eq) and all(a.free_symbols for a in guard.expr.args)
        if (place := guard.sloc.maybe_user_loc) is not None and not is_match:
            yield guard.expr.free_symbols, place.rpartition("  # ")[2].rpartition(":")[0]


def random_inputs(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """The tensors that stand for numbers from Python's `random`."""
    inputs = module.graph.find_nodes(op="placeholder")
    return [n for n in inputs if isinstance(getattr(n, "_dynamo_source", None), RandomValueSource)]


def lost_rounding() -> torch.fx.Node | None:
    """A `round` to tens of a symbolic int, which torch took for the int itself and so erased."""
    if torch._guards.TracingContext.try_get() is None:
        return None
    tracer: Any = InstructionTranslator.current_tx().output.root_tracer
    traced = getattr(tracer, "tracked_proxyable_vt", None) or getattr(
        tracer, "tracked_tensor_or_symint_vt", ()
    )
    for node in (value.proxy.node for value in traced if hasattr(value, "sym_num")):
        digits = [*node.args[1:], *node.kwargs.values()] if node.target == "__round__" else []
        is_int = isinstance(node.meta.get("example_value"), torch.SymInt)
        if is_int and any(not isinstance(n, int) or n < 0 for n in digits):
            return node
    return None


def guard_requires_grad(module: torch.fx.GraphModule) -> None:
    """Without such a guard, torch 2.11 skips a parameter's others while its dict is unchanged."""
    for node in module.graph.find_nodes(op="placeholder") if IS_BEFORE_2_14 else ():
        given = node.meta.get("grapharg")
        if given is not None and given.is_tensor and given.fake_tensor is not None:
            flag = AttrSource(given.source, "requires_grad")
            install_guard(flag.make_guard(GuardBuilder.CONSTANT_MATCH))


def forward_hooks(module: torch.nn.Module) -> tuple[Any, ...]:
    return *module._forward_pre_hooks.values(), *module._forward_hooks.values()


def global_forward_hooks() -> list[Any]:
    return [hook for table in GLOBAL_HOOKS[:2] for hook in table.values()]


def traced_files() -> set[str]:
    """The source files behind the graph that is being compiled."""
    return {code.co_filename for code in traced_code()}


@contextmanager
def graph_breaks() -> Iterator[list[tuple[str, str]]]:
    """Yields a list that, after the block, holds each break's reason and formatted stack."""
    found: list[tuple[str, str]] = []
    known_breaks = len(utils.graph_break_reasons)
    known_frames = list(utils.get_compilation_metrics())
    yield found
    for record in utils.graph_break_reasons[known_breaks:]:
        found.append((record.reason, "".join(traceback.format_list(record.user_stack))))
    # A break that Dynamo cannot resume from, as in a loop, leaves its whole frame to Python.
    for frame in utils.get_compilation_metrics():
        if frame.fail_user_frame_filename and not any(frame is known for known in known_frames):
            line = frame.fail_user_frame_filename, frame.fail_user_frame_lineno
            stack = traceback.format_list([traceback.FrameSummary(*line, frame.co_name or "?")])
            found.append((frame.fail_reason or "", stack[0]))
