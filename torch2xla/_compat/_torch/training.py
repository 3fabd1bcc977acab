"""The private torch names that training needs."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config, exc, utils
from torch._dynamo.comptime import comptime
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun
from torch._guards import TracingContext
from torch._higher_order_ops.effects import _EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.passes._tensorify_python_scalars import tensorify_python_scalars
from torch.optim import lr_scheduler
from torch.optim import optimizer as optimizer_module

from torch2xla._compat._torch import IS_BEFORE_2_14

__all__ = ["from_fun", "to_fun"]

GRAPH_BREAKS = (exc.Unsupported, exc.UserError, exc.FailOnRecompileLimitHit)
DynamoError = exc.TorchDynamoException

no_torch_function_override = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
get_data = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
copy_each = torch._foreach_copy_


@contextmanager
def functional_tracing() -> Iterator[Callable[[], None]]:
    """The modes under which AOTAutograd calls make_fx. The trace first calls what this yields."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # it would outlive the trace, holding fake tensors
    try:
        with (
            enable_python_dispatcher(),
            FunctionalTensorMode() as mode,
            torch.autograd.set_multithreading_enabled(False),
        ):
            # Ops with side effects, such as linalg's checks, are ordered by passing this along.
            yield lambda: mode._tokens.update({_EffectType.ORDERED: torch.zeros(0)})
    finally:
        torch.set_autocast_cache_enabled(cached)


def one_time_logging_skipped() -> Any:
    """transformers adds these methods to Logger, and each call of one would break the graph."""
    methods = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")}
    ignored = {*config.ignore_logging_functions, *methods} - {None}
    return config.patch(ignore_logging_functions=_Unlogged(ignored) if IS_BEFORE_2_14 else ignored)


@contextmanager
def loss_tracing(with_autograd: bool) -> Iterator[None]:
    """A checkpointed layer may set Python state, as transformers' do. That then happens once."""
    with (
        one_time_logging_skipped(),
        config.patch(
            skip_fwd_side_effects_in_bwd_under_checkpoint=True, trace_autograd_ops=with_autograd
        ),
        warnings.catch_warnings(),
    ):
        # The Trainer's loss asks which packages are installed, and no user can act on this.
        cached = r"(?s)Dynamo detected a call to a `functools.lru_cache`.*[/\\]transformers[/\\]"
        warnings.filterwarnings("ignore", cached)
        yield


def break_if_gradients_were_set() -> None:
    """In code that Dynamo traces. It would store `.grad` only once the graph has run."""
    comptime(_break_if_gradients_were_set)


def _break_if_gradients_were_set(context: Any) -> None:
    effects = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    if any(
        v.is_tensor() and v.source and "grad" in names
        for v, names in effects.store_attr_mutations.items()
    ):
        raise exc.Unsupported("it sets .grad, or calls backward()")


def require_grad_in_graph(tensor: Tensor) -> Tensor:
    """In code that Dynamo traces: `requires_grad_()`, which it refuses for most tensors."""
    _require_grad(tensor)
    comptime(_note_requires_grad)
    return tensor


@torch.compiler.allow_in_graph
def _require_grad(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_()


def _note_requires_grad(context: Any) -> None:
    variable = context.get_local("tensor")._i_will_not_complain_if_bc_breaks_VariableTracker()
    variable.realize().requires_grad = True


def tag_region(*args: Any, **kwargs: Any) -> Any:
    """As under AOTAutograd, with no hooks on saved tensors. They would refuse an in-place op."""
    with utils._disable_saved_tensors_hooks_during_tracing():
        return torch.ops.higher_order.tag_activation_checkpoint(*args, **kwargs)


def is_function_call(node: fx.Node) -> bool:
    """Whether this node of a Dynamo graph applies an autograd.Function."""
    return node.target is torch.ops.higher_order.autograd_function_apply


def enters_float16_autocast(node: fx.Node) -> bool:
    if node.target is not torch.amp.autocast_mode._enter_autocast:
        return False
    device, dtype, enabled, *_ = node.args
    return bool(enabled and (dtype or torch.get_autocast_dtype(str(device))) == torch.float16)


class _Unlogged(dict[str, None]):
    """A set that JSON sees as empty. Dynamo 2.11 logs its settings, and fails on a function."""

    def __init__(self, members: set[Any]) -> None:
        self.members = members

    def __iter__(self) -> Iterator[Any]:
        return iter(self.members)

    def __contains__(self, item: object) -> bool:
        return item in self.members


def was_written(functional: Any) -> bool:
    return torch._functionalize_has_data_mutation(functional.elem)  # type: ignore[attr-defined]


def has_known_value(functional: Any) -> bool:
    """A trace follows the value of a small `torch.tensor(...)`, which can then serve as a size."""
    return getattr(from_fun(functional), "constant", None) is not None


def was_reshaped(functional: Any) -> bool:
    return torch._functionalize_has_metadata_mutation(functional.elem)  # type: ignore[attr-defined]


def backend_fakes(examples: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Inside a Dynamo backend: its fake mode, and the inputs with the sizes that Dynamo chose."""
    context = TracingContext.get()
    mode: Any = context.fake_mode

    def fake(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        sizes = context.tensor_to_context.get(value)
        source = sizes and sizes.tensor_source
        return mode.from_tensor(value, symbolic_context=sizes, source=source, trace=sizes is None)

    return mode, list(map(fake, examples))


@contextmanager
def with_constants(fake_mode: Any) -> Iterator[None]:
    """Enters the mode, which then takes the real tensors that a Dynamo graph holds too."""
    allowed, fake_mode.allow_non_fake_inputs = fake_mode.allow_non_fake_inputs, True
    try:
        with fake_mode:
            yield
    finally:
        fake_mode.allow_non_fake_inputs = allowed


def floats_to_tensors(module: fx.GraphModule, fake_mode: Any) -> None:
    """Keeps a Python float that changes between calls in its tensor, as AOTAutograd does."""
    tensorify_python_scalars(module, fake_mode.shape_env, fake_mode)


def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def result_count(op: Any) -> int:
    return len(op._schema.returns)


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """The optimizer's `step` function, without the layer that profiles it and runs hooks."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "__code__", None) is _HOOK_RUNNER else step


_HOOK_RUNNER = torch.optim.Optimizer.profile_hook_step(len).__code__


def module_of(function: Any) -> str:
    """Where its code was written. `functools.wraps` would disguise `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def has_torchs_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether no layer of its class's `step` is the user's."""
    innermost = inspect.unwrap(type(optimizer).step, stop=_is_foreign)
    return not _is_foreign(innermost)


def _is_foreign(function: Any) -> bool:
    return not module_of(function).startswith("torch.")


def replaced_method(optimizer: Any) -> str | None:
    """One that was set on the object. A scheduler's `step` only notes that it was called."""
    kind = type(optimizer)
    for name, value in vars(optimizer).items():
        if callable(value) and callable(stock := getattr(kind, name, None)):
            is_schedulers = module_of(value) == lr_scheduler.__name__ and value.__wrapped__ is stock
            is_put_back = getattr(value, "__func__", None) is stock and value.__self__ is optimizer
            if not (is_schedulers or is_put_back):
                return name
    return None


def step_hooks(optimizer: Any) -> list[Callable[..., Any]]:
    return [
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *optimizer_module._global_optimizer_pre_hooks.values(),
        *optimizer_module._global_optimizer_post_hooks.values(),
    ]


def forward_hooks(module: torch.nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_hooks


def is_input_grads_hook(hook: Any) -> bool:
    """The one that `enable_input_require_grads` adds, or PEFT's copy of it."""
    package = (getattr(hook, "__module__", None) or "").partition(".")[0]
    name = getattr(hook, "__name__", "")
    return package in ("transformers", "peft") and name.startswith("make_inputs_require_grad")


def has_gradient_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_accumulator_hooks(tensor: Tensor) -> bool:
    """Those on its node in autograd's graph, which only registering another can show. Slow."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(tensor).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (after, before))


def note_step_taken(optimizer: Any) -> None:
    """Schedulers warn if they are stepped before this is set."""
    optimizer._opt_called = True
