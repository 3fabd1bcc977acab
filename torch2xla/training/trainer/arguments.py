"""Refuses, by name, each argument of the Trainer that a compiled step cannot honour."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
import transformers

from torch2xla._compat import _trainer
from torch2xla._compat._torch import training
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.errors import OptionError, UnsupportedError, explain, user_line
from torch2xla.options import Options
from torch2xla.runtime.weights import declare
from torch2xla.training.errors import UntraceableOptimizer
from torch2xla.training.rehearsal import check_optimizer, rehearse
from torch2xla.training.step import settings_for

_USE_A_MESH = 'To use several devices, run one process and pass xla={"mesh": mesh}.'
_USE_THE_STOCK = "Or use transformers.Trainer on torch2xla.wrap(model)."

# Each of these has to be off: why, and what to do.
_REFUSED = {
    "fp16": ("a compiled step has no loss scaling", "Pass bf16=True."),
    "deepspeed": ("DeepSpeed runs the step itself", _USE_A_MESH),
    "fsdp": ("torch's FSDP runs the step itself", 'Pass xla={"mesh": mesh, "shardings": "fsdp"}.'),
    "parallelism_config": ("XLA splits the work itself", _USE_A_MESH),
    **dict.fromkeys(
        ("torch_compile_mode", "torch_compile_backend", "torch_compile"),
        (
            "the step is compiled for XLA already",
            "Leave out torch_compile, torch_compile_backend and torch_compile_mode.",
        ),
    ),
    "use_liger_kernel": ("XLA cannot run Triton kernels", "Leave it out."),
    "auto_find_batch_size": (
        "a step that runs out of memory may lose the weights that it was updating",
        "Set per_device_train_batch_size.",
    ),
}
# The others have kernels of their own, or update weights during the backward pass.
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd")


def checked_settings(model: Any, xla: Any) -> Settings:
    if not _trainer.HAS_GRAD_NORM_METHOD:
        cause = f"transformers {transformers.__version__} is too old for torch2xla.Trainer."
        raise UnsupportedError(explain(cause, user_line(), "Run: pip install -U transformers"))
    if not isinstance(xla, Mapping | None):
        _refuse(f"xla={xla!r:.60}", "it is not a dict", 'Pass options, as in {"device": "tpu"}.')
    settings = settings_for(model, xla or {})
    if settings.options.freeze:
        _refuse("freeze=True", "training changes the weights", "Leave it out.")
    return settings


def for_evaluation(settings: Settings) -> Settings:
    """Only a symbolic batch is padded to suit a mesh, and the very first may be a short one."""
    return settings if settings.options.mesh is None else replace(settings, dynamic=True)


def check_before_setup(args: Any) -> None:
    """The stock Trainer would act on these, or fail on them less clearly, as it sets up."""
    if args is None:
        return
    for name, (reason, remedy) in _REFUSED.items():
        if value := getattr(args, name, None):
            _refuse(f"{name}={value!r:.60}", reason, remedy)
    if "underflow_overflow" in (args.debug or ()):
        reason = "it reads every layer's output in Python"
        _refuse('debug="underflow_overflow"', reason, 'Try xla={"verify": True}.')
    if (getattr(args, "activation_checkpointing_kwargs", None) or {}).get("offload"):
        reason = "activations never leave the compiled step"
        _refuse("offload in activation_checkpointing_kwargs", reason, "Leave it out.")


def check_after_setup(trainer: Any, options: Options) -> None:
    args = trainer.args
    if args.world_size > 1:
        _refuse(f"world_size={args.world_size}", "it runs in one process", _USE_A_MESH)
    if args.n_gpu > 1:
        remedy = f"Show torch one card with CUDA_VISIBLE_DEVICES. {_USE_A_MESH} Add use_cpu=True."
        _refuse(f"n_gpu={args.n_gpu}", "DataParallel runs the model itself", remedy)
    # Accelerate also takes this from its environment variables.
    if (precision := trainer.accelerator.mixed_precision) not in ("no", "bf16"):
        _refuse(f"mixed_precision={precision!r}", *_REFUSED["fp16"])
    _check_placement(trainer, options)
    _check_optimizer_arguments(trainer)


def _check_placement(trainer: Any, options: Options) -> None:
    placement = declare(trainer.model, options)
    if placement is None or placement.rules is None:
        return
    if placement.spans_processes:
        reason = "each process would read the same batches"
        _refuse("a mesh that spans processes", reason, "Use torch2xla.train_step in a loop.")
    ways = placement.rules.size(placement.rules.data_axes)
    size = trainer.args.per_device_train_batch_size
    if size > 1 and size % ways:
        reason = f"that is the batch of the whole mesh, which splits it {ways} ways"
        _refuse(f"per_device_train_batch_size={size}", reason, f"Pass a multiple of {ways}.")


def _check_optimizer_arguments(trainer: Any) -> None:
    if trainer.optimizer is not None:
        check_traceable("optimizers", getattr(trainer.optimizer, "optimizer", trainer.optimizer))
    elif trainer.optimizer_cls_and_kwargs is not None:
        kind, settings = trainer.optimizer_cls_and_kwargs
        is_class = isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
        # Any other way to make one needs the model, and is checked at the first step.
        if is_class and not {"params", "model", "optimizer_dict"} & set(settings):
            sample = kind([torch.nn.Parameter(torch.ones(2, 2))], **settings)
            check_traceable("optimizer_cls_and_kwargs", sample)
    elif (name := trainer.args.optim.value) not in OPTIMIZERS:
        remedy = f"Pass one of {', '.join(OPTIMIZERS)}. {_USE_THE_STOCK}"
        _refuse(f"optim={name!r}", "its update cannot be traced", remedy)


def check_traceable(argument: str, optimizer: Any) -> None:
    """Changes nothing. The user's own step() could, so it first runs when a step is due."""
    subject, remedy = f"the optimizer from {argument}", f"Use SGD or AdamW. {_USE_THE_STOCK}"
    if hasattr(optimizer, "eval") or hasattr(optimizer, "train"):
        _refuse(subject, "it swaps the weights between train() and eval()", remedy)
    try:
        check_optimizer(optimizer)
        params = (param for group in optimizer.param_groups for param in group["params"])
        if training.has_torchs_step(optimizer):
            rehearse(optimizer, {id(param) for param in params if param.requires_grad})
    except UntraceableOptimizer as error:
        _refuse(subject, str(error).partition("\n")[0].rstrip("."), remedy)


def _refuse(subject: str, reason: str, remedy: str) -> NoReturn:
    cause = f"torch2xla.Trainer cannot take {subject}: {reason}."
    raise OptionError(explain(cause, user_line(), remedy))
