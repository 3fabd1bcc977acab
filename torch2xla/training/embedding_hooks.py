"""Keeps a hook that transformers and PEFT add for checkpointing from breaking the graph.

It makes frozen embeddings' output require a gradient. Only eager's reentrant checkpointing needs
that, and Dynamo cannot trace it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torch2xla._compat._torch import training


class EmbeddingHooks:
    def __init__(self, model: nn.Module) -> None:
        # An embedding may get its hook later, and walking the model at each step would be slow.
        self._modules = [
            module
            for module in model.modules()
            if isinstance(module, nn.Embedding)
            or any(map(training.is_input_grads_hook, training.forward_hooks(module).values()))
        ]

    @contextmanager
    def untraced(self) -> Iterator[None]:
        """For a call that is one graph or none. Eager code between graphs would need the hook."""
        found = [
            (hooks, key, hook)
            for hooks in map(training.forward_hooks, self._modules)
            for key, hook in hooks.items()
            if training.is_input_grads_hook(hook)
        ]
        try:
            for hooks, key, _ in found:
                hooks[key] = _require_grad_in_eager
            yield
        finally:
            for hooks, key, hook in found:
                hooks[key] = hook


def _require_grad_in_eager(module: nn.Module, inputs: Any, output: Tensor) -> None:
    if not torch.compiler.is_dynamo_compiling():
        output.requires_grad_(True)
