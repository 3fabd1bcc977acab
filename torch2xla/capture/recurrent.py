"""Keeps each layer of an RNN, GRU or LSTM as one op, which XLA runs as a loop.

Traced as they are, torch unrolls them over time and leaves out the dropout between layers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch2xla._compat._torch import has_tangent, transforms_active


def _layer_in_torch(
    cell: str, x: Tensor, state: list[Tensor], weights: list[Tensor], biases: bool, reverse: bool
) -> list[Tensor]:
    hidden = [s[None] for s in state] if cell == "lstm" else state[0][None]
    x = x.flip(0) if reverse else x
    # cuDNN has a backward only in training mode, which with no dropout changes nothing else.
    out, *last = getattr(torch, cell)(x, hidden, weights, biases, 1, 0.0, True, False, False)
    return [out.flip(0) if reverse else out, *(s[0] for s in last)]


def _fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t.clone(memory_format=torch.contiguous_format) for t in tensors]


@torch.library.custom_op("torch2xla::rnn_layer", mutates_args=())
def rnn_layer(
    cell: str, x: Tensor, state: list[Tensor], weights: list[Tensor], biases: bool, reverse: bool
) -> list[Tensor]:
    """One direction of one layer over a time-major `x`: its outputs, then its last state."""
    return _fresh(_layer_in_torch(cell, x, state, weights, biases, reverse))


@torch.library.custom_op("torch2xla::rnn_layer_backward", mutates_args=())
def rnn_layer_backward(
    grads: list[Tensor],
    cell: str,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    biases: bool,
    reverse: bool,
) -> list[Tensor]:
    """The gradients of `x`, the state and the weights."""
    layer = partial(_layer_in_torch, cell, biases=biases, reverse=reverse)
    with torch.enable_grad():  # or oneDNN keeps no workspace for its backward
        pull = torch.func.vjp(layer, x, state, weights)[1]
    x_grad, state_grads, weight_grads = pull(grads)
    return _fresh([x_grad, *state_grads, *weight_grads])


@rnn_layer.register_fake
def _(cell: str, x: Tensor, state: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape[0], *state[0].shape), *_fresh(state)]


@rnn_layer_backward.register_fake
def _(grads: Any, cell: str, x: Tensor, state: Any, weights: Any, *_: Any) -> list[Tensor]:
    return _fresh([x, *state, *weights])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.cell, x, state, weights, *ctx.settings = inputs
    ctx.save_for_backward(x, *state, *weights)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    def split(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        return tensors[0], list(tensors[1 : len(grads)]), list(tensors[len(grads) :])

    if torch.is_grad_enabled():  # the op for the backward has no derivative of its own
        # Views, or a state that came from these weights would count twice.
        own = [t.view_as(t).requires_grad_() for t in ctx.saved_tensors]
        outs = _layer_in_torch(ctx.cell, *split(own), *ctx.settings)
        results = list(torch.autograd.grad(outs, own, grads, create_graph=True))
    else:
        results = rnn_layer_backward(grads, ctx.cell, *split(ctx.saved_tensors), *ctx.settings)
    return None, *split(results), None, None


rnn_layer.register_autograd(_backward, setup_context=_save)


def _stack_of_layers(
    cell: str,
    x: Tensor,
    hidden: Any,
    weights: Sequence[Tensor],
    biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    hidden = hidden if cell == "lstm" else [hidden]
    # A custom op has no rule for torch.func's transforms, for tangents or for autocast.
    plain = transforms_active() or torch.is_autocast_enabled(x.device.type)
    plain = plain or has_tangent([x, *hidden, *weights])
    run_layer: Callable[..., list[Tensor]] = _layer_in_torch if plain else rnn_layer
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    x, last_states = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        if layer and dropout and train:
            x = torch.dropout(x, dropout, True)
        outs = []
        for i in range(layer * directions, (layer + 1) * directions):
            own, reverse = list(weights[i * each : (i + 1) * each]), i % directions == 1
            out, *last = run_layer(cell, x, [h[i] for h in hidden], own, biases, reverse)
            outs.append(out)
            last_states.append(last)
        x = torch.cat(outs, 2) if bidirectional else outs[0]
    x = x.transpose(0, 1) if batch_first else x
    return x, *map(torch.stack, zip(*last_states, strict=True))


def _run(cell: str, *args: Any, **kwargs: Any) -> Any:
    # The overload for packed sequences has the weights fourth.
    if kwargs or not isinstance(args[3], bool):
        return getattr(torch, cell)(*args, **kwargs)
    return _stack_of_layers(cell, *args)


def lstm(*args: Any, **kwargs: Any) -> Any:
    return _run("lstm", *args, **kwargs)


def gru(*args: Any, **kwargs: Any) -> Any:
    return _run("gru", *args, **kwargs)


def rnn_tanh(*args: Any, **kwargs: Any) -> Any:
    return _run("rnn_tanh", *args, **kwargs)


def rnn_relu(*args: Any, **kwargs: Any) -> Any:
    return _run("rnn_relu", *args, **kwargs)


# What to call in place of each torch function while tracing.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    getattr(torch, fn.__name__): fn for fn in (lstm, gru, rnn_tanh, rnn_relu)
}
