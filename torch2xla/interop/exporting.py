"""export and export_generate: a torch model as StableHLO that runs without torch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from torch import Tensor, nn

from torch2xla._compat import _jax, _torch
from torch2xla.compiler.lowering.pipeline import prepare
from torch2xla.compiler.passes.decompositions import find_decomposition
from torch2xla.converters import TABLE, Target
from torch2xla.converters.dtypes import jax_dtype
from torch2xla.errors import CompileError, Error, OptionError, explain, summary, user_line
from torch2xla.generation.cache_arrays import as_tuples
from torch2xla.graph.ops import placeholders
from torch2xla.graph.spec import TensorSpec, spec_of
from torch2xla.graph.symbols import evaluate
from torch2xla.interop.arrays import check_representable, to_numpy
from torch2xla.interop.dimensions import DimensionRules, Dimensions, dimensions
from torch2xla.interop.evaluation import spoiled_unless
from torch2xla.interop.jax_function import ModelFunction, State, default_platform
from torch2xla.interop.program import PureFunction
from torch2xla.interop.snapshot import Snapshot
from torch2xla.interop.stage import Stage
from torch2xla.interop.trace import trace
from torch2xla.interop.trees import split
from torch2xla.module import wrap
from torch2xla.options import PLATFORMS

# A serialized program is one flatbuffer, of at most 2 GiB. Some of that goes to its code.
MAX_EMBEDDED_BYTES = 2**31 - 2**24


def export(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    platforms: Sequence[str] | None = None,
    embed_weights: bool = True,
) -> jax.export.Exported:
    """Exports the model's forward. `dynamic_shapes` is as in `torch.export.export`.

    The result's `call` takes the example's tensor arguments as arrays; all others are fixed. With
    `embed_weights=False`, it first takes the params and buffers that `to_jax` returns.
    """
    platforms = _checked_platforms(platforms)
    function = ModelFunction(model, args, kwargs)
    snapshot, call = function.snapshot, function.example
    if embed_weights:
        _check_size(snapshot)
    dynamic = Dimensions((), {})
    if dynamic_shapes is not None:
        args, kwargs = function.arguments
        dynamic = dimensions(snapshot, args, kwargs, dynamic_shapes)
    decompositions = _early_decompositions() if dynamic.bindings else None
    traced = trace(snapshot, call, None, dynamic.arguments, decompositions)
    if traced.updated_buffers:
        cause = f"The model updates {traced.updated_buffers[0]}, and an exported one never will."
        warnings.warn(explain(cause, user_line(), "Call model.eval() first."), stacklevel=2)
    target = _target(platforms, folds_rows=bool(snapshot.composites))

    def forward(params: Any, buffers: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Inside JAX's trace, where a symbolic size can become a value.
        graph = prepare(traced.graph, dynamic.bindings, target, DimensionRules)
        program = PureFunction(snapshot, call, traced, graph, target)
        weights = _in_order(snapshot, params, buffers)
        values = program.run([*weights, *jax.tree.leaves((args, kwargs))], None)
        return _serializable(traced.result.fill(values[: program.result_count]))

    def abstract(spec: TensorSpec) -> jax.ShapeDtypeStruct:
        shape = tuple(evaluate(size, dynamic.bindings, DimensionRules) for size in spec.shape)
        return jax.ShapeDtypeStruct(shape, jax_dtype(spec.dtype))

    inputs = (abstract(spec_of(node)) for node in placeholders(traced.graph)[len(snapshot.specs) :])
    args, kwargs = _arrays_only(*as_tuples(call.structure.fill(inputs)))
    return _export(forward, snapshot, embed_weights, platforms, args, kwargs)


def export_generate(
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    platforms: Sequence[str] | None = None,
    embed_weights: bool = True,
    **settings: Any,
) -> jax.export.Exported:
    """Exports `model.generate(**inputs, **settings)`, greedy or sampling, as one function.

    The result's `call` takes arrays in the order of `inputs`, with ids as int32, and then a JAX key
    if it samples. The example's batch and prompt length are the most that it takes. It returns
    `generate`'s tokens, padded to the length limit. With `embed_weights=False`, it first takes the
    params and buffers that `to_jax` returns.
    """
    # These need transformers.
    from torch2xla.generation.export import function, limits
    from torch2xla.generation.export.search import find_search

    platforms, snapshot = _checked_platforms(platforms), Snapshot(model)
    if embed_weights:
        _check_size(snapshot)
    search = find_search(snapshot.model, inputs, settings)
    for name, tensor in inputs.items():
        check_representable(tensor, f"inputs[{name!r}]")
    wrapper = wrap(limits.without_adapter(snapshot.model))
    limits.check_foreign_code(wrapper, inputs, bool(search.blank))
    stage = partial(Stage, snapshot, _target(platforms, folds_rows=True))
    generation = function.Generation(snapshot.model, search, inputs, stage)

    def generate(params: State, buffers: State, *arrays: Array) -> Array:
        tokens, ok = generation(_in_order(snapshot, params, buffers), *arrays)
        return spoiled_unless(ok, tokens)

    return _export(generate, snapshot, embed_weights, platforms, generation.signature(), {})


def _target(platforms: Sequence[str], folds_rows: bool) -> Target:
    platform = platforms[0] if len(platforms) == 1 else "any"
    return Target(platform, folds_rows=folds_rows and platform == "cpu")


def _in_order(snapshot: Snapshot, params: State, buffers: State) -> list[Array]:
    return [*(params[n] for n in snapshot.parameters), *(buffers[n] for n in snapshot.buffers)]


def _embedded(snapshot: Snapshot) -> tuple[State, State]:
    """The params and buffers, as constants of the function that JAX is tracing."""

    def constant(name: str, tensor: Tensor) -> Array:
        array = jax.numpy.asarray(to_numpy(tensor, name))
        # XLA would otherwise turn quantized weights into floats as it compiles, and keep those.
        return lax.optimization_barrier(array) if name in snapshot.parts else array

    return (
        {name: constant(name, tensor) for name, tensor in snapshot.parameters.items()},
        {name: constant(name, tensor) for name, tensor in snapshot.buffers.items()},
    )


def _export(
    function: Callable[..., Any],
    snapshot: Snapshot,
    embed_weights: bool,
    platforms: Sequence[str],
    args: Any,
    kwargs: Any,
) -> jax.export.Exported:
    """`function` takes the params and the buffers, and then `args` and `kwargs`."""

    def with_weights(*args: Any, **kwargs: Any) -> Any:
        return function(*_embedded(snapshot), *args, **kwargs)

    def abstract(names: Iterable[str]) -> dict[str, jax.ShapeDtypeStruct]:
        specs = {name: snapshot.specs[name] for name in names}
        return {n: jax.ShapeDtypeStruct(s.shape, jax_dtype(s.dtype)) for n, s in specs.items()}

    if not embed_weights:
        args = (abstract(snapshot.parameters), abstract(snapshot.buffers), *args)
    jitted = jax.jit(with_weights if embed_weights else function)
    try:
        with _jax.short_locations():
            return jax.export.export(jitted, platforms=platforms)(*args, **kwargs)
    except Error:
        raise
    except Exception as error:
        cause = f"JAX could not export this model for {', '.join(platforms)}: {summary(error)}"
        remedy = "Export for fewer platforms, or with fewer dynamic dimensions."
        raise CompileError(explain(cause, user_line(), remedy)) from error


def _checked_platforms(platforms: Any) -> tuple[str, ...]:
    if platforms is None:
        return (default_platform(),)
    names = (platforms,) if isinstance(platforms, str) else tuple(platforms)
    if not names or not set(names) <= set(PLATFORMS):
        cause = f"platforms cannot be {platforms!r}."
        raise OptionError(explain(cause, user_line(), f"Pass some of {', '.join(PLATFORMS)}."))
    return tuple(dict.fromkeys(names))


def _check_size(snapshot: Snapshot) -> None:
    size = sum(spec.numel * jax_dtype(spec.dtype).itemsize for spec in snapshot.specs.values())
    if size > MAX_EMBEDDED_BYTES:
        cause = f"The weights take {size / 1e9:.1f} GB, and an exported program holds at most 2 GB."
        remedy = "Pass embed_weights=False, and give the weights to each call."
        raise Error(explain(cause, user_line(), remedy))


def _early_decompositions() -> dict[Any, Callable[..., Any]]:
    """Lowering decomposes only at concrete sizes, so with symbolic ones the trace has to."""
    missing = (op for op in _torch.decomposition_table if TABLE.find(op) is None)
    return {op: rule for op in missing if (rule := find_decomposition(op))}


def _arrays_only(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Drops the arguments that hold no array, and turns constants inside the others to None."""

    def arrays(value: Any) -> Any:
        return jax.tree.map(lambda x: x if isinstance(x, jax.ShapeDtypeStruct) else None, value)

    return (
        tuple(arrays(value) for value in args if split(value)[0]),
        {name: arrays(value) for name, value in kwargs.items() if split(value)[0]},
    )


def _serializable(value: Any) -> Any:
    """Named tuples would have to be registered in each process that loads the program."""
    if isinstance(value, dict):
        return {key: _serializable(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(map(_serializable, value))
    return None if isinstance(value, str) else value
