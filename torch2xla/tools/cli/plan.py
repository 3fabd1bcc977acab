"""`torch2xla plan MODEL`: whether a Hugging Face model fits a GPU, from its config alone."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

import torch2xla
from torch2xla.errors import Error
from torch2xla.tools.cli import models

_TOKENS = 1024


def plan(arguments: Namespace) -> bool:
    """Prints the report, and says whether the model fits."""
    model = models.without_weights(arguments.model, getattr(torch, arguments.dtype))
    model.train(arguments.train)
    inputs: dict[str, Any] = _inputs(model, arguments.batch or arguments.count, arguments.tokens)
    if arguments.checkpointing:
        if not (arguments.train and model.supports_gradient_checkpointing):
            raise Error("--checkpointing needs --train, and a model that supports it.")
        model.gradient_checkpointing_enable()
        model.disable_input_require_grads()  # a hook for frozen embeddings, which these are not
    target: Any = model
    if arguments.train:
        model.config.get_text_config().use_cache = False
        target = torch2xla.train_step(model, torch.optim.AdamW(model.parameters()), _loss)
    elif arguments.generate:
        if not model.can_generate():
            raise Error(f"{type(model).__name__} cannot generate.\nLeave --generate out.")
        inputs.pop("decoder_input_ids", None)
        target, inputs["max_new_tokens"] = model.generate, arguments.generate
    options = {"shardings": arguments.shardings} if arguments.count > 1 else {}
    with torch.set_grad_enabled(arguments.train):
        report = torch2xla.plan(target, (), inputs, arguments.gpu, arguments.count, **options)
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return report.fits


def _inputs(model: Any, batch: int, tokens: int | None) -> dict[str, Tensor]:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    has_table = any(
        isinstance(module, torch.nn.Embedding) and module.num_embeddings == limit
        for module in model.modules()
    )
    if limit and has_table and tokens and tokens > limit:
        raise Error(f"{type(model).__name__} has positions for {limit} tokens.\nLower --tokens.")
    length = tokens or min(_TOKENS, limit or _TOKENS)

    def resized(x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x.new_zeros(batch, *x.shape[1:], dtype=model.dtype)
        return x[:, :1].repeat(batch, length)

    return {name: resized(x) for name, x in models.main_inputs(model).items()}


def _loss(model: Any, **inputs: Tensor) -> Tensor:
    """A language model's own. For any other, one that reads all of its first output."""
    if model.get_output_embeddings() is not None and "input_ids" in inputs:
        return model(**inputs, labels=inputs.get("decoder_input_ids", inputs["input_ids"])).loss
    return model(**inputs)[0].float().square().mean()
