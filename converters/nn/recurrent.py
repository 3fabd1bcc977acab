"""Recurrent layers as scans over time, and the fused cells that CUDA tracing emits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch2xla.converters.context import Context
from torch2xla.converters.dtypes import cast, widen
from torch2xla.converters.real import Real
from torch2xla.converters.registry import OpName, aten, converter
from torch2xla.converters.results import as_results

torch2xla = OpName("torch2xla")

State = Sequence[Array]


class Weights(NamedTuple):
    input: Array
    hidden: Array
    input_bias: Array | None
    hidden_bias: Array | None
    projection: Array | None


def _named(weights: Sequence[Array], biases: bool) -> Weights:
    padded: list[Any] = [*weights[:2], *([] if biases else [None, None]), *weights[2:], None]
    return Weights(*padded[:5])


def _linear(x: Array, weight: Array) -> Array:
    x = cast(x, weight.dtype)
    contraction = (((x.ndim - 1,), (1,)), ((), ()))
    return lax.dot_general(x, weight, contraction, preferred_element_type=widen(x).dtype)


def _plus(x: Array, bias: Array | None) -> Array:
    return widen(x) if bias is None else widen(x) + widen(bias)


def _lstm_gates(gates: Array) -> list[Array]:
    i, f, g, o = jnp.split(gates, 4, -1)
    return [lax.logistic(i), lax.logistic(f), lax.tanh(g), lax.logistic(o)]


def _gru_gates(from_input: Array, from_hidden: Array) -> list[Array]:
    (ir, iz, i_new), (hr, hz, h_new) = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    reset = lax.logistic(ir + hr)
    return [reset, lax.logistic(iz + hz), lax.tanh(i_new + reset * h_new), h_new]


def _step(cell: str, from_input: Array, from_hidden: Array, state: State) -> list[Array]:
    if cell == "lstm":
        i, f, g, o = _lstm_gates(from_input + from_hidden)
        memory = f * state[1] + i * g
        return [o * lax.tanh(memory), memory]
    if cell == "gru":
        _, update, new, _ = _gru_gates(from_input, from_hidden)
        return [new + update * (state[0] - new)]
    return [(lax.tanh if cell == "rnn_tanh" else jax.nn.relu)(from_input + from_hidden)]


def _scan(
    real: Real,
    cell: str,
    w: Weights,
    reverse: bool,
    from_input: Array,
    nudges: Array | None,
    state: State,
) -> list[Array]:
    """Outputs, then the last state. `nudges` is added to each step's share from the state."""
    hidden = w.hidden.T  # once, outside the loop

    def step(state: State, inputs: Any) -> tuple[State, Array]:
        product = jnp.dot(
            cast(state[0], hidden.dtype), hidden, preferred_element_type=state[0].dtype
        )
        new = _step(cell, inputs[0], _plus(_plus(product, w.hidden_bias), inputs[1]), state)
        if w.projection is not None:
            new[0] = _linear(new[0], w.projection)
        if inputs[2] is not None:  # a step of padding passes the state on
            new = [jnp.where(inputs[2], after, old) for after, old in zip(new, state, strict=True)]
        return new, new[0]

    first: State = list(map(widen, state))
    last, outs = lax.scan(step, first, (from_input, nudges, real.flags(0)), reverse=reverse)
    return [outs, *last]


@converter(torch2xla.rnn_layer.default)
def rnn_layer(
    ctx: Context, cell: str, x: Array, state: State, weights: State, biases: bool, reverse: bool
) -> tuple[Array, ...]:
    w = _named(weights, biases)
    from_input = _plus(_linear(x, w.input), w.input_bias)
    return as_results(ctx, _scan(ctx.real, cell, w, reverse, from_input, None, state))


def _layer_gradients(
    real: Real, grads: State, cell: str, x: Array, state: State, w: Weights, reverse: bool
) -> tuple[Array, State, Weights]:
    def run(from_input: Array, nudges: Array, state: State, projection: Any) -> list[Array]:
        return _scan(
            real, cell, w._replace(projection=projection), reverse, from_input, nudges, state
        )

    def over_time(gates: Array, inputs: Array) -> Array:
        operands = cast(gates, x.dtype), cast(inputs, x.dtype)
        return jnp.einsum("tbg,tbi->gi", *operands, preferred_element_type=gates.dtype)

    # The loop yields each step's gate gradients, so a weight's is one product, not one a step.
    from_input = _plus(_linear(x, w.input), w.input_bias)
    (outs, *_), pull = jax.vjp(run, from_input, jnp.zeros_like(from_input), state, w.projection)
    input_gates, hidden_gates, state_grads, projection = pull(list(map(widen, grads)))
    first = widen(state[0])[None]
    before = jnp.concatenate([outs[1:], first] if reverse else [first, outs[:-1]])
    weight_grads = Weights(
        over_time(input_gates, x),
        over_time(hidden_gates, before),
        None if w.input_bias is None else input_gates.sum((0, 1)),
        None if w.hidden_bias is None else hidden_gates.sum((0, 1)),
        projection,
    )
    return _linear(input_gates, w.input.T), state_grads, weight_grads


@converter(torch2xla.rnn_layer_backward.default)
def rnn_layer_backward(
    ctx: Context,
    grads: State,
    cell: str,
    x: Array,
    state: State,
    weights: State,
    biases: bool,
    reverse: bool,
) -> tuple[Array, ...]:
    x_grad, state_grads, w = _layer_gradients(
        ctx.real, grads, cell, x, state, _named(weights, biases), reverse
    )
    return as_results(ctx, [x_grad, *state_grads, *(g for g in w if g is not None)])


def _mkldnn_operands(tensors: State, biases: bool) -> tuple[Array, State, State]:
    x, *weights, h, c = tensors
    return x, [s.reshape(s.shape[-2:]) for s in (h, c)], weights if biases else weights[:2]


@converter(aten.mkldnn_rnn_layer.default)
def mkldnn_lstm(ctx: Context, *args: Any) -> tuple[Array, ...]:
    reverse, biases = args[7], args[12]
    x, state, weights = _mkldnn_operands(args[:7], biases)
    results = rnn_layer(ctx, "lstm", x, state, weights, biases, reverse)
    return tuple(r.reshape(out.shape) for r, out in zip(results, ctx.out, strict=True))


@converter(aten.mkldnn_rnn_layer_backward.default)
def mkldnn_lstm_backward(ctx: Context, *args: Any) -> tuple[Array, ...]:
    reverse, biases = args[13], args[17]
    x, state, weights = _mkldnn_operands(args[:7], biases)
    grads = [
        jnp.zeros_like(like) if grad is None else grad.reshape(like.shape)
        for grad, like in zip(args[10:13], [args[7], *state], strict=True)
    ]
    x_grad, state_grads, w = _layer_gradients(
        ctx.real, grads, "lstm", x, state, _named(weights, biases), reverse
    )
    return as_results(ctx, [x_grad, *w[:4], *(g.reshape(args[5].shape) for g in state_grads)])


@converter(aten._thnn_fused_lstm_cell.default)
def fused_lstm_cell(
    ctx: Context,
    from_input: Array,
    from_hidden: Array,
    memory: Array,
    input_bias: Array | None,
    hidden_bias: Array | None,
) -> tuple[Array, ...]:
    i, f, g, o = gates = _lstm_gates(
        _plus(from_input, input_bias) + _plus(from_hidden, hidden_bias)
    )
    memory = f * widen(memory) + i * g
    return as_results(ctx, [o * lax.tanh(memory), memory, jnp.concatenate(gates, -1)])


@converter(aten._thnn_fused_lstm_cell_backward_impl.default)
def fused_lstm_cell_backward(
    ctx: Context,
    hidden_grad: Array | None,
    memory_grad: Array | None,
    before: Array,
    after: Array,
    workspace: Array,
    has_bias: bool,
) -> tuple[Array, ...]:
    i, f, g, o = jnp.split(widen(workspace), 4, -1)
    squashed = lax.tanh(widen(after))
    dh = _plus(jnp.zeros_like(squashed), hidden_grad)
    dc = _plus(dh * o * (1 - squashed * squashed), memory_grad)
    parts = [dc * g * i * (1 - i), dc * widen(before) * f * (1 - f), dc * i * (1 - g * g)]
    gates = jnp.concatenate([*parts, dh * squashed * o * (1 - o)], -1)
    return as_results(ctx, [gates, dc * f, gates.sum(0)])


@converter(aten._thnn_fused_gru_cell.default)
def fused_gru_cell(
    ctx: Context,
    from_input: Array,
    from_hidden: Array,
    hidden: Array,
    input_bias: Array | None,
    hidden_bias: Array | None,
) -> tuple[Array, ...]:
    hidden = widen(hidden)
    r, z, new, h_new = _gru_gates(_plus(from_input, input_bias), _plus(from_hidden, hidden_bias))
    workspace = jnp.concatenate([r, z, new, hidden, h_new], -1)
    return as_results(ctx, [new + z * (hidden - new), workspace])


@converter(aten._thnn_fused_gru_cell_backward.default)
def fused_gru_cell_backward(
    ctx: Context, grad: Array, workspace: Array, has_bias: bool
) -> tuple[Array, ...]:
    (r, z, new, hidden, h_new), grad = jnp.split(widen(workspace), 5, -1), widen(grad)
    new_grad = grad * (1 - z) * (1 - new * new)
    shared = [new_grad * h_new * r * (1 - r), grad * (hidden - new) * z * (1 - z)]
    inputs, hiddens = (jnp.concatenate([*shared, last], -1) for last in (new_grad, new_grad * r))
    return as_results(ctx, [inputs, hiddens, grad * z, inputs.sum(0), hiddens.sum(0)])
