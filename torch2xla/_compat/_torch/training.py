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
from torch._dynamo import config, exc
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun
from torch._guards import TracingContext
from torch._higher_order_ops.effects import _EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.passes._tensorify_python_scalars import tensorify_python_scalars
from torch.optim import optimizer as optimizer_module
from torch.utils._python_dispatch import TorchDispatchMode

from torch2xla._compat._torch import IS_BEFORE_2_14

__all__ = ["TorchDispatchMode", "from_fun", "to_fun"]

GRAPH_BREAKS = (exc.Unsupported, exc.UserError, exc.FailOnRecompileLimitHit)

no_torch_function_override = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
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
def loss_tracing() -> Iterator[None]:
    """A checkpointed layer may set Python state, as transformers' do. That then happens once."""
    with (
        one_time_logging_skipped(),
        config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
        warnings.catch_warnings(),
    ):
        # The Trainer's loss asks which packages are installed, and no user can act on this.
        cached = r"(?s)Dynamo detected a call to a `functools.lru_cache`.*[/\\]transformers[/\\]"
        warnings.filterwarnings("ignore", cached)
        yield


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
    return inspect.unwrap(type(optimizer).step, stop=lambda fn: not hasattr(fn, "hooked"))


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


def note_step_taken(optimizer: Any) -> None:
    """Schedulers warn if they are stepped before this is set."""
    optimizer._opt_called = True
