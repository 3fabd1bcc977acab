"""Runs a compiled call again in PyTorch, for the derivatives that its backward graph cannot give.

It is Dynamo's graph that runs, since aten graphs have lost `no_grad` and autograd functions.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch2xla._compat import _torch
from torch2xla._compat._torch import autograd
from torch2xla.errors import UnsupportedError, explain
from torch2xla.graph.ops import is_draw
from torch2xla.runtime import fallback, weights

aten = torch.ops.aten

Gradients = list[Tensor | None]

_OTHER_DRAWS = "Its random numbers cannot be repeated there."
_CLONE = "Pass a .clone()."

# The choice of attention kernel is one for the whole process.
_choosing_attention = threading.RLock()


class Replay:
    """Made while a graph is traced, in the modes that Dynamo then guards."""

    def __init__(
        self, module: Any, examples: Sequence[Any], line: str | None, strict: bool
    ) -> None:
        self.module, self.line, self.strict = module, line, strict
        self.tracked = list(map(_is_tracked, examples))
        self.is_grad_enabled = torch.is_grad_enabled()
        kinds = ("cpu", "cuda") if torch.cuda.is_initialized() else ("cpu",)
        self.casts = [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]

    def hidden_random_state(self) -> list[bytes]:
        """The generators' states, if the graph has an op that could draw from them unseen."""
        calls = (n.target for n in self.module.graph.nodes if n.op == "call_function")
        if all(map(autograd.shows_its_draws, calls)):
            return []
        cards = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *cards)]


class Call:
    """What one call was given. Make it before the graph writes to any input."""

    # What the graph drew from each of its random ops. None for one that it left out.
    draws: Sequence[Tensor | None] = ()
    # From the inputs and results of Dynamo's graph, the values that get tangents.
    differentiated: Callable[[Sequence[Any], Sequence[Any]], list[Any]] | None = None

    def __init__(self, replay: Replay, args: Sequence[Any], written: dict[int, bool]) -> None:
        """`written` has the inputs that will be, each with whether its old value matters."""
        self._replay, self._written = replay, written
        self.inputs = inputs = list(args)
        for i, matters in written.items():
            if matters:
                weights.fetch(args[i])
                with torch.enable_grad():
                    inputs[i] = args[i].clone()
        self._packed: dict[int, Tensor] = {}
        if _torch.saved_tensor_hooks_active():  # checkpointing or offloading must get to free these
            for i, x in enumerate(inputs):
                if getattr(x, "grad_fn", None) and torch.is_grad_enabled():
                    self._packed[i], inputs[i] = _Packed.apply(x), None
        self._versions = autograd.versions(inputs)

    def _unpack(self) -> None:
        while self._packed:
            i, holder = self._packed.popitem()
            [self.inputs[i]] = holder.grad_fn.saved_tensors  # type: ignore[union-attr]
            self._versions[i] = _torch.version(self.inputs[i])
        # A weight may have been unfrozen since the call.
        pairs = zip(self.inputs, self._replay.tracked, strict=True)
        self.inputs = [x.detach() if _is_tracked(x) and not was else x for x, was in pairs]

    def with_history(self, found: Sequence[Any], tangents: Gradients) -> Sequence[Any]:
        """For create_graph=True: XLA's gradients, which can now be differentiated."""
        self._unpack()
        return _Gradients.apply(self, found, *self.inputs, *tangents)

    def gradients(self, tangents: Gradients) -> Gradients:
        """A backward pass that is wholly in PyTorch."""

        def first_order() -> Gradients:
            inputs, results = self._forward()
            return _pull(results, tangents, inputs, torch.is_grad_enabled())

        self._unpack()
        return self._in_torch(first_order, fallback.ODD_GRADIENT)

    def second_order(self, tangents: Gradients, cotangents: Gradients) -> Gradients:
        """Given those of the gradients, the cotangents of the inputs and then of the tangents."""

        def differentiate_twice() -> Gradients:
            (inputs, results), own = self._forward(), _aliases(tangents)
            wanted = [None if c is None else x for x, c in zip(inputs, cotangents, strict=True)]
            found = _pull(results, own, wanted, True)
            return _pull(found, cotangents, [*inputs, *own], torch.is_grad_enabled())

        return self._in_torch(differentiate_twice, fallback.SECOND_ORDER)

    def _in_torch(self, work: Callable[[], Gradients], reason: fallback.Reason) -> Gradients:
        reason = reason._replace(line=self._replay.line)
        with _torch.no_torch_function():
            return fallback.run_in_torch(work, (), reason, self._replay.strict)

    def _forward(self) -> tuple[list[Any], list[Any]]:
        """Stand-ins for the inputs, and the values that get tangents."""
        if self.differentiated is None:
            self._refuse("It writes to an input that shares memory with another.", _CLONE)
        versions = zip(self._versions, autograd.versions(self.inputs), strict=True)
        if any(a != b and self._written.get(i, True) for i, (a, b) in enumerate(versions)):
            self._refuse("One of its inputs has since been changed in place.", _CLONE)
        state = self._replay.hidden_random_state()
        with autograd.outside_transforms(), ExitStack() as stack:
            weights.fetch(*self.inputs, *self.draws)
            inputs = _aliases(self.inputs)
            with torch.enable_grad():
                args = [x.clone() if i in self._written else x for i, x in enumerate(inputs)]
            stack.enter_context(torch.set_grad_enabled(self._replay.is_grad_enabled))
            for cast in self._replay.casts:
                stack.enter_context(torch.autocast(*cast))
            # Only this kernel has a second derivative.
            stack.enter_context(_choosing_attention)
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            draws = iter(self.draws)
            if self.draws:
                # As in tracing, so that the same random ops come in the same order.
                stack.enter_context(autograd.enable_python_dispatcher())
                stack.enter_context(_Redraw(draws, self._refuse))
            results = self._replay.module.forward(*args)
        if state != self._replay.hidden_random_state() or any(x is not None for x in draws):
            self._refuse(_OTHER_DRAWS)
        return inputs, self.differentiated(args, results)

    def _refuse(self, why: str, remedy: str = "Run this part in eager mode.") -> NoReturn:
        cause = f"This derivative needs a compiled call to run again in PyTorch. {why}"
        raise UnsupportedError(explain(cause, self._replay.line, remedy))


def are_plain(tangents: Gradients) -> bool:
    """Whether a backward graph can take them."""
    is_batched = _torch.transforms_active() or any(map(autograd.is_batched, tangents))
    return not (is_batched or _torch.has_tangent(tangents))


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _aliases(values: Sequence[Any]) -> list[Any]:
    """A gradient by one of these is partial, even if another of the values was made from it."""
    with torch.enable_grad():
        return [_Alias.apply(x) if _is_tracked(x) else x for x in values]


class _Packed(torch.autograd.Function):
    """Keeps a tensor as autograd would."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.empty(0)


class _Alias(torch.autograd.Function):
    """Unlike a view, this takes any layout and any subclass."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.detach())
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.set_materialize_grads(False))
    backward = jvp = staticmethod(lambda ctx, grad: grad)


def _pull(
    results: Sequence[Any], tangents: Gradients, inputs: Sequence[Any], create_graph: bool
) -> Gradients:
    pairs = zip(results, tangents, strict=True)
    used = [(y, tangent) for y, tangent in pairs if tangent is not None and _is_tracked(y)]
    tracked = list(filter(_is_tracked, inputs))
    if not (used and tracked):
        return [None] * len(inputs)
    ys, given = zip(*used, strict=True)
    # The hidden base of several views may have been traced in another shape, as a product's is.
    with torch.enable_grad():
        ys = tuple(y if y.shape == g.shape else y.view(g.shape) for y, g in used)
    # Part of the way may lie in a graph that is still needed, as a custom function's does.
    found = iter(torch.autograd.grad(ys, tracked, given, True, create_graph, allow_unused=True))
    return [next(found) if _is_tracked(x) else None for x in inputs]


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, found: Sequence[Any], *operands: Any) -> tuple[Any, ...]:
        ctx.call = call
        ctx.save_for_backward(*operands[len(call.inputs) :])
        ctx.set_materialize_grads(False)
        return tuple(None if grad is None else grad.detach() for grad in found)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.call.second_order(list(ctx.saved_tensors), list(cotangents))


class _Redraw(_torch.TorchDispatchMode):
    """Answers each random op with what XLA drew for it."""

    supports_higher_order_operators = True

    def __init__(self, draws: Iterator[Tensor | None], refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._draws, self._refuse = draws, refuse

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_draw(op, args, kwargs):
            return op(*args, **kwargs)
        draw: Any = next(self._draws, ...)
        cards = {kwargs.get("device"), *(x.device for x in args if isinstance(x, Tensor))}
        is_rrelu = op.overloadpacket in (aten.rrelu_with_noise, aten.rrelu_with_noise_)
        before: Any = args[0].clone() if is_rrelu else None
        # The op still runs, for its result's layout.
        with torch.random.fork_rng([card for card in cards if card and card.type == "cuda"]):
            result = op(*args, **kwargs)
        if draw is None:
            return result
        is_dropout = op is aten.native_dropout.default
        own = result[1] if is_dropout else args[1] if is_rrelu else result
        if not (isinstance(own, Tensor) and isinstance(draw, Tensor) and own.shape == draw.shape):
            self._refuse(_OTHER_DRAWS)
        own.copy_(draw)
        if is_dropout:
            scale = 0.0 if args[1] == 1 else 1 / (1 - args[1])
            result[0].copy_(aten.native_dropout_backward(args[0], own, scale))
        elif is_rrelu:
            result.copy_(before * own)
        return result
