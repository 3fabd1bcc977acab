"""Traces one call of a model into a functional aten graph, on fake tensors."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from jax import Array, lax
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch2xla._compat import _torch
from torch2xla._compat._torch import exporting
from torch2xla.capture.functional import Joint, Seeds, trace_joint
from torch2xla.compiler.lowering.support import DATA_DEPENDENT, Unlowerable
from torch2xla.converters import Context
from torch2xla.converters.registry import converter
from torch2xla.errors import Error, UnsupportedError, explain, summary, user_line
from torch2xla.generation.cache_arrays import as_caches
from torch2xla.graph.capture import capture
from torch2xla.graph.facts import body_of
from torch2xla.graph.ops import is_random, op_name, outputs, placeholders
from torch2xla.graph.spec import TensorSpec, spec_of
from torch2xla.graph.symbols import symbols_of
from torch2xla.interop import writes
from torch2xla.interop.composites import assembled
from torch2xla.interop.observer import Observer, has_custom_backward
from torch2xla.interop.snapshot import Modes, Snapshot
from torch2xla.interop.trees import Structure, plain, split


@dataclass(frozen=True)
class Call:
    """All that a trace depends on."""

    # Of the parameters, then the buffers, then the arguments.
    specs: tuple[TensorSpec, ...]
    structure: Structure
    modes: Modes
    # Runs in place of the model's forward, and calls the model itself.
    function: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Trace:
    """The graph returns the result's tensors, then each buffer.

    With gradients, it also takes a cotangent for each of `cotangents`, and also returns the
    gradient of each input, or None.
    """

    graph: fx.Graph
    result: Structure
    steers_gradients: bool
    cotangents: tuple[int, ...]
    updated_buffers: tuple[str, ...]


def stop_gradient(x: Any) -> Any:
    """Stands for `detach`, which is no mere view once JAX differentiates the graph."""
    return x.detach()


@converter(stop_gradient)
def _stop_gradient(ctx: Context, x: Array) -> Array:
    return lax.stop_gradient(x)


def trace(
    snapshot: Snapshot,
    call: Call,
    gradients_of: Trace | None = None,
    symbolic_arguments: Sequence[Tensor] = (),
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> Trace:
    run = _Run(snapshot, call)
    specs = list(call.specs)
    if gradients_of is not None:
        specs += [spec_of(outputs(gradients_of.graph)[i]) for i in gradients_of.cotangents]
    if symbolic_arguments:
        fake_mode = symbolic_arguments[0].fake_mode  # type: ignore[attr-defined]
    else:
        fake_mode = _torch.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

    def traced(run: _Run) -> Joint:
        with explained(), _torch.neutral_dispatch(), snapshot.installed(call.modes):
            with fake_mode:
                fakes = [spec.empty() for spec in specs]
            fakes[len(call.specs) - len(symbolic_arguments) : len(call.specs)] = symbolic_arguments
            with fake_mode, exporting.as_compiler(fake_mode), torch.enable_grad():
                # With no table at all, make_fx would turn each detach into an alias.
                return trace_joint(run, fakes, dict(decompositions or {}))

    joint = traced(run)
    if run.changes_attributes and call.function is None and gradients_of is None:
        traced(_Run(snapshot, call, seeks_state=True))
    graph = capture(joint.module)
    _, values, gradients = joint.outputs(graph)
    if gradients_of is not None:
        if sum(map(is_random, graph.nodes)) > run.draws:
            cause = "Activation checkpointing would draw other random numbers for the gradients."
            remedy = "Turn it off in the model, and use jax.checkpoint."
            raise UnsupportedError(explain(cause, user_line(), remedy))
        buffers_at = range(len(snapshot.parameters), len(snapshot.specs))
        values += [None if i in buffers_at else gradients.get(i) for i in range(len(call.specs))]
    graph.output_node().args = (tuple(values),)
    _finish(graph, symbols_of(tuple(map(spec_of, placeholders(graph)))))

    buffers = placeholders(graph)[len(snapshot.parameters) :]
    states = zip(snapshot.buffers, buffers, outputs(graph)[run.result_count :], strict=False)
    updated = tuple(name for name, before, after in states if before is not after)
    return Trace(graph, run.result, run.steers_gradients, run.cotangents, updated)


class _Run:
    """The model as a function of flat tensors, which notes what the graph cannot hold."""

    result: Structure
    result_count: int
    steers_gradients: bool
    cotangents: tuple[int, ...]
    # How many random ops the forward pass has.
    draws: int
    changes_attributes: bool

    def __init__(self, snapshot: Snapshot, call: Call, seeks_state: bool = False) -> None:
        self.snapshot, self.call, self._seeks_state = snapshot, call, seeks_state

    def __call__(self, *tensors: Tensor) -> tuple[list[Tensor], Seeds]:
        inputs, cotangents = tensors[: len(self.call.specs)], tensors[len(self.call.specs) :]
        snapshot = self.snapshot
        originals = [*snapshot.parameters.values(), *snapshot.buffers.values()]
        parameters, arguments = inputs[: len(snapshot.parameters)], inputs[len(originals) :]
        for tensor in (*parameters, *arguments):
            tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
        hooked = [p for p in zip(originals, parameters, strict=False) if exporting.has_hooks(p[0])]
        for original, parameter in hooked:
            exporting.copy_hooks(original, parameter)
        replacements = dict(zip(map(id, originals), inputs, strict=False))
        state = dict(zip(snapshot.specs, inputs, strict=False))
        for name, composite in snapshot.composites.items():
            replacements[id(composite)] = assembled(name, composite, state)
        snapshot.substitute(replacements)
        called = snapshot.model if self.call.function is None else self.call.function
        observer, before = Observer(snapshot.modules, replacements), writes.attributes(snapshot)

        def forward() -> tuple[Any, list[Tensor], list[Tensor]]:
            # A model may write to its arguments, which autograd forbids for a leaf.
            given = [t.clone() for t in arguments]
            args, kwargs = as_caches(self.call.structure.fill(given))
            held = split((args, kwargs))[0]
            with observer:
                returned = called(*args, **kwargs)
            stored = [x for x in split((args, kwargs))[0] if id(x) not in set(map(id, held))]
            return returned, given, stored

        if self._seeks_state:
            writes.refuse_state(snapshot, forward, arguments)
            return [], []
        returned, given, stored = forward()
        self.changes_attributes = bool(writes.changed(before, writes.attributes(snapshot)))
        results, self.result = split(plain(returned))
        self.result_count = len(results)
        self.cotangents = tuple(i for i, result in enumerate(results) if result.requires_grad)
        # The observer cannot see what a subclass's own code does with gradients off.
        self.steers_gradients = bool(snapshot.composites) or (
            bool(self.cotangents)
            and (observer.steers_gradients or bool(hooked) or has_custom_backward(results))
        )
        writes.refuse_written("parameter", dict(zip(snapshot.parameters, parameters, strict=True)))
        if self.call.function is None:
            writes.refuse_written("argument", {f"#{i}": x for i, x in enumerate(given)}, results)
            if not set(map(id, stored)) <= set(map(id, results)):
                writes.refuse("a list or dict among its arguments", "Return the new values.")
        self.draws = sum(map(is_random, observer.graph.nodes))
        seeds = zip((results[i] for i in self.cotangents), cotangents, strict=False)
        return [*results, *self._buffers()], list(seeds)

    def _buffers(self) -> list[Tensor]:
        """As the model has them now, since it may have assigned new tensors."""
        snapshot = self.snapshot
        return [reduce(getattr, name.split("."), snapshot.model) for name in snapshot.buffers]  # type: ignore[misc]


@contextmanager
def explained() -> Iterator[None]:
    """Words torch's tracing errors as the cause, the model's line and a remedy."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        line = user_line("".join(traceback.format_tb(error.__traceback__)))
        if isinstance(error, exporting.DATA_DEPENDENT_ERRORS):
            cause = "The model's control flow is data-dependent: Python reads a tensor's value."
            remedy = (
                "Use torch.where or torch.cond. "
                "If the value is an argument that jax.jit traces, name it in static_argnames."
            )
            raise UnsupportedError(explain(cause, line, remedy)) from error
        cause = f"The model failed on these arguments: {summary(error)}"
        remedy = "Check their names, shapes and dtypes against the examples'."
        raise Error(explain(cause, line, remedy)) from error


def _finish(graph: fx.Graph, known_sizes: set[Any]) -> None:
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not _must_run(node):
            graph.erase_node(node)
    for node in graph.nodes:
        if node.target is torch.ops.aten.detach.default:
            node.target = stop_gradient
        elif (body := body_of(node)) is not None:
            _finish(body, known_sizes)
        elif node.op == "call_function" and not symbols_of(spec_of(node)) <= known_sizes:
            raise Unlowerable.at(node, DATA_DEPENDENT)


def _must_run(node: fx.Node) -> bool:
    """Checks give no value. Unused draws stay, so every trace of a call numbers them alike."""
    is_check = op_name(node.target).startswith(("aten._assert_async", "aten._linalg_check"))
    return is_check or is_random(node)
