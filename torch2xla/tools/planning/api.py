"""plan: takes one call through the route of `device=` or `mesh=`, to devices that are absent."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, NoReturn

import numpy as np
import torch
from jax.sharding import AbstractMesh, Mesh
from torch import Tensor, nn

from torch2xla._compat._torch import pytree
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.compiler.lowering.support import FAILED
from torch2xla.compiler.targets.cards import Card, absent_devices, card_named
from torch2xla.compiler.targets.discovery import POOL_SHARE
from torch2xla.errors import CompileError, FallbackWarning, OptionError, explain, user_line
from torch2xla.interop.trees import example_call
from torch2xla.module import unwrap, wrap
from torch2xla.module.function import WrappedFunction
from torch2xla.module.wrapper import Wrapper
from torch2xla.runtime import fallback
from torch2xla.runtime.planning import planning
from torch2xla.runtime.verification.comparison import same_random_state
from torch2xla.tools import untouched
from torch2xla.tools.planning.report import Plan, ProgramPlan
from torch2xla.tools.planning.stand_ins import StandIns
from torch2xla.training.step import TrainStep, train_step

# Each of these would need a program to run, or to be loaded.
_SET_ASIDE = {"device": None, "background": False, "verify": False, "cache_dir": False}


def plan(
    target: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    gpu: str = "h100",
    count: int = 1,
    **options: Any,
) -> Plan:
    """Compiles one call for `count` cards of a kind, and reports whether it fits. Nothing runs.

    `target` is a model, a function, a wrapper's `generate` or a step from `train_step`, and its
    tensors may be on the meta device. `options` are `wrap`'s, over those that `target` has.
    Unless the model is in eval mode, a result that needs gradients gets its backward pass too.
    """
    card = card_named(gpu)
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
        _refuse(f"plan's count cannot be {count!r}.", "Pass a number of cards, from 1 up.")
    if isinstance(target, type) or not callable(target):
        remedy = "Pass a model, a function, a wrapper's generate, or a step from train_step."
        _refuse(f"plan cannot compile {target!r:.80}.", remedy)
    if options.get("device") is not None:
        _refuse("plan chooses the device itself.", "Name the card with gpu=.")
    args, kwargs = example_call(args, kwargs)
    settings, count = _settings(target, options, card, int(count))

    stand_ins = StandIns()
    modules = _modules(target, (args, kwargs))
    with (
        same_random_state(),
        stand_ins.installed(modules),
        _fallbacks() as fallbacks,
        planning() as ledger,
    ):
        _call(target, *stand_ins.arguments((args, kwargs)), settings, stand_ins, modules)
    if not ledger.programs:
        cause = "No part of this call reached XLA, so there is nothing to plan."
        raise CompileError(explain(cause, user_line(), "\n".join(fallbacks)))
    programs = [ProgramPlan.of(program.executable.compiled) for program in ledger.programs]
    usable = int(card.memory_bytes * POOL_SHARE)
    return Plan(card.name, count, usable, ledger.peak_bytes, programs, fallbacks)


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise OptionError(explain(cause, user_line(), remedy))


def _generating_model(target: Any) -> Any:
    owner: Any = getattr(target, "__self__", None)
    return owner if hasattr(owner, "generation_config") and target == owner.generate else None


def _own_settings(target: Any) -> Settings:
    if isinstance(target, TrainStep):
        own = target._options
        return Settings(given={option.name: getattr(own, option.name) for option in fields(own)})
    if isinstance(target, WrappedFunction):
        return target._compiler.settings
    owner = getattr(target, "__self__", target)
    return owner._xla_compiler.settings if isinstance(owner, Wrapper) else Settings()


def _settings(target: Any, options: dict[str, Any], card: Card, count: int) -> tuple[Settings, int]:
    """The settings with absent devices in them, and how many those are."""
    own = _own_settings(target)
    tracing = {name: options.pop(name) for name in ("fullgraph", "dynamic") if name in options}
    given = {**own.given, **options, **_SET_ASIDE}
    mesh = given.get("mesh")
    if mesh is None and count == 1 and given.get("shardings") is None:
        given["device"] = absent_devices(card, 1)[0]
        return replace(own, given=given, **tracing), 1
    if mesh is not None and (not isinstance(mesh, Mesh | AbstractMesh) or mesh.empty):
        _refuse(f"The option mesh cannot be {mesh!r}.", "Pass a Mesh or an AbstractMesh.")
    if mesh is not None and count not in (1, mesh.size):
        _refuse(f"count is {count}, and the mesh has {mesh.size} devices.", "Leave count out.")
    shape = {"data": count} if mesh is None else mesh.shape
    devices = np.array(absent_devices(card, count if mesh is None else mesh.size))
    given["mesh"] = Mesh(devices.reshape(*shape.values()), tuple(shape))
    return replace(own, given=given, **tracing), devices.size


def _modules(target: Any, arguments: Any) -> list[nn.Module]:
    if isinstance(target, TrainStep):
        found = [target._model, *untouched.modules_behind(target._loss_fn, arguments)]
    else:
        found = untouched.modules_behind(unwrap(target), arguments)
    return list({id(module): module for module in map(unwrap, found)}.values())


def _call(
    target: Any,
    args: Any,
    kwargs: Any,
    settings: Settings,
    stand_ins: StandIns,
    modules: list[nn.Module],
) -> None:
    def wrapped(model: Any) -> Any:
        return wrap(unwrap(model), settings.fullgraph, settings.dynamic, **settings.given)

    if isinstance(target, TrainStep):
        progress = target._progress
        step = train_step(
            wrapped(target._model),
            stand_ins.optimizer(progress.optimizer),
            target._loss_fn,
            progress.accumulate,
            progress.max_grad_norm,
        )
        # The calls that only add up gradients have a program of their own.
        for _ in range(progress.accumulate):
            step(*args, **kwargs)
    elif (model := _generating_model(target)) is not None:
        from torch2xla.generation.rehearsals import at_full_length  # which needs transformers

        with at_full_length():
            wrapped(model).generate(*args, **kwargs)
    else:
        leaves = pytree.tree_leaves(wrapped(target)(*args, **kwargs))
        outputs = [x for x in leaves if isinstance(x, Tensor) and x.grad_fn is not None]
        if outputs and (not modules or any(module.training for module in modules)):
            tangents = list(map(torch.zeros_like, outputs))
            if tracked := stand_ins.tracked():
                torch.autograd.grad(outputs, tracked, tangents, allow_unused=True)


@contextmanager
def _fallbacks() -> Iterator[list[str]]:
    """Collects what would run in PyTorch. What XLA refuses is an error: that is the question."""
    messages: list[str] = []
    fallback.forget_reports()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            warnings.filterwarnings("error", f".*{FAILED}", FallbackWarning)
            yield messages
    except FallbackWarning as refusal:
        raise CompileError(str(refusal).rpartition("\n")[0]) from None
    finally:
        fallback.forget_reports()  # a real call should still warn of them
    for warning in caught:
        if not issubclass(warning.category, FallbackWarning):
            warnings.warn_explicit(warning.message, None, warning.filename, warning.lineno)  # type: ignore[arg-type]
        elif str(warning.message) not in messages:
            messages.append(str(warning.message))
