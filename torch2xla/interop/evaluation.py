"""Evaluates a trace on JAX values, with torch's gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from torch import fx

from torch2xla.compiler.lowering.walker import Walker
from torch2xla.converters import Target
from torch2xla.converters.context import NO_FAILURE
from torch2xla.errors import UnsupportedError, explain, user_line
from torch2xla.interop.fusions import fenced
from torch2xla.interop.trace import Trace

# A graph's outputs, and whether every check passed. That is None if there are no checks.
Outcome = tuple[list[Any], Array | None]
Evaluate = Callable[[Sequence[Array], Array | None], Outcome]


def walk(graph: fx.Graph, target: Target, inputs: Sequence[Array], key: Array | None) -> Outcome:
    def evaluate(inputs: Sequence[Array], key: Array | None) -> Outcome:
        walker = Walker(target, key)
        values = walker.run(graph, inputs)
        failure = walker.failure if walker.checks else None
        return values, None if failure is None else failure == NO_FAILURE

    return (fenced(evaluate) if target.platform in ("cpu", "any") else evaluate)(inputs, key)


def with_torch_gradients(forward: Evaluate, joint: Evaluate, trace: Trace) -> Evaluate:
    """`forward`, differentiated by the graph of torch's own backward pass that `joint` runs.

    Both rules run the whole joint graph, and XLA drops or merges what is unused or repeated.
    """

    def cotangent_zeros(inputs: Sequence[Array], key: Array | None) -> list[Array]:
        results = jax.eval_shape(forward, inputs, key)[0]
        return [jnp.zeros(results[i].shape, results[i].dtype) for i in trace.cotangents]

    def forward_rule(inputs: Sequence[Array], key: Array | None) -> tuple[Outcome, Any]:
        values, ok = joint([*inputs, *cotangent_zeros(inputs, key)], key)
        has_checks = jax.eval_shape(forward, inputs, key)[1] is not None
        return (values[: -len(inputs)], ok if has_checks else None), (inputs, key)

    def backward_rule(saved: Any, cotangents: Any) -> tuple[list[Any], None]:
        inputs, key = saved
        # For complex numbers, torch's gradients are the conjugates of JAX's.
        given = [jnp.conj(cotangents[0][i]) for i in trace.cotangents]
        gradients = joint(_once_differentiable([*inputs, *given]), key)[0][-len(inputs) :]
        return [g if g is None else jnp.conj(g) for g in gradients], None

    function = jax.custom_vjp(lambda inputs, key: forward(inputs, key))
    function.defvjp(forward_rule, backward_rule)
    return lambda inputs, key: function(list(inputs), key)


@jax.custom_jvp
def _once_differentiable(values: Any) -> Any:
    return values


@_once_differentiable.defjvp
def _(primals: Any, tangents: Any) -> Any:
    cause = "This model has no second derivative in JAX, since it defines gradients of its own."
    remedy = "Use .detach() in place of torch.no_grad, hooks and torch.autograd.Function."
    raise UnsupportedError(explain(cause, user_line(), remedy))


def spoiled_unless(ok: Array, value: Array) -> Array:
    """A pure function cannot raise, so after a failed check its results are plainly wrong."""
    if jnp.issubdtype(value.dtype, jnp.inexact):
        # A product, so that the gradients are NaN too.
        return value * jnp.where(ok, 1, np.nan).astype(value.dtype)
    if value.dtype == np.bool_:
        return value & ok
    limits = jnp.iinfo(value.dtype)
    return lax.select(ok, value, jnp.full_like(value, limits.min or limits.max))


def mesh_of(values: Sequence[Any]) -> Any:
    """The abstract mesh that the values are spread over, or None."""
    meshes = (jax.typeof(value).sharding.mesh for value in values)
    return next((mesh for mesh in meshes if not mesh.empty), None)


def with_auto_axes(
    function: Callable[..., Any], mesh: Any, arguments: Sequence[Any], result_count: int
) -> Callable[..., Any]:
    """Leaves shardings inside `function` to XLA, where JAX's explicit axes would need each op's.

    A result that leads with the arguments' batch size is split as they are.
    """
    types = [jax.typeof(argument) for argument in arguments if argument.ndim]
    batches = {t.shape[0]: t.sharding.spec[0] for t in types if any(t.sharding.spec[:1])}

    def placed(value: Array, is_result: bool) -> NamedSharding:
        axes = batches.get(value.shape[0]) if is_result and value.ndim else None
        return NamedSharding(mesh, PartitionSpec(axes) if axes else PartitionSpec())

    def run(inputs: Sequence[Array], key: Array | None) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = partial(jax.sharding.auto_axes, function, axes=mesh.explicit_axes)
            shapes = jax.eval_shape(automatic(out_sharding=PartitionSpec()), inputs, key)
            shardings = [placed(shape, i < result_count) for i, shape in enumerate(shapes)]
            return automatic(out_sharding=shardings)(inputs, key)

    return run
