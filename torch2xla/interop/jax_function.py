"""to_jax: a torch model as a pure JAX function."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, tree_util
from torch import Tensor, nn

from torch2xla._support.bounded import BoundedTable
from torch2xla.converters import TABLE, Target
from torch2xla.converters.dtypes import TORCH_DTYPES, jax_dtype
from torch2xla.errors import Error, explain, user_line
from torch2xla.generation import cache_arrays
from torch2xla.graph.spec import TensorSpec, dense_strides
from torch2xla.interop.arrays import check_representable, narrowed, to_array
from torch2xla.interop.evaluation import mesh_of, with_auto_axes
from torch2xla.interop.program import PureFunction
from torch2xla.interop.snapshot import Modes, Snapshot
from torch2xla.interop.trace import Call
from torch2xla.interop.trees import example_call, is_array, split, split_call

State = dict[str, Array]


def to_jax(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> tuple[Callable[..., tuple[Any, State]], State, State]:
    """Returns `fn`, and copies of the model's parameters and buffers under torch's names.

    `fn(params, buffers, *args, rng_key=None, **kwargs)` is pure, and gives the model's result
    and the updated buffers. It keeps the train or eval mode that the model has now, and traces
    the model again for each new shape.
    """
    function = ModelFunction(model, args, kwargs)
    function.check_example()

    def fn(
        params: State, buffers: State, /, *args: Any, rng_key: Array | None = None, **kwargs: Any
    ) -> tuple[Any, State]:
        key, modes = None if rng_key is None else checked_key(rng_key), function.snapshot.modes
        result, updates = function(params, buffers, args, kwargs, lambda: key, modes)
        return result, {**buffers, **updates}

    return fn, copied(function.snapshot.parameters), copied(function.snapshot.buffers)


def copied(tensors: Mapping[str, Tensor]) -> State:
    return {name: to_array(tensor, name) for name, tensor in tensors.items()}


def checked_key(key: Any) -> Array:
    if is_array(key) and (key.dtype, key.ndim) == (np.uint32, 1):
        return jax.random.wrap_key_data(key)
    if not (is_array(key) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0):
        cause = f"rng_key must be one JAX key, and is {key!r}."
        raise Error(explain(cause, user_line(), "Pass rng_key=jax.random.key(seed)."))
    return key


class ModelFunction:
    """Picks, and if need be traces, the program for each call of a model."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self.snapshot = snapshot = Snapshot(model)
        args, kwargs = self.arguments = cache_arrays.packed(
            snapshot.model, example_call(args, kwargs), {}
        )
        self._cache_forms = cache_arrays.forms_in(self.arguments)
        # Settings such as use_cache=False hold unless a call gives another value.
        self.settings = {name: value for name, value in kwargs.items() if not split(value)[0]}
        self._examples = {}
        for path, example in tree_util.tree_leaves_with_path((args, kwargs)):
            if isinstance(example, Tensor):
                check_representable(example, f"The example {_name(path)}")
                self._examples[path] = self._spec(example.shape, example.dtype, example.device)
        state = [self._spec(s.shape, s.dtype, s.device) for s in snapshot.specs.values()]
        self._state = dict(zip(snapshot.specs, state, strict=True))
        specs = (*state, *self._argument_specs(args, kwargs))
        self.example = Call(specs, split_call(args, kwargs)[1], snapshot.modes)
        self._programs: BoundedTable[Any, PureFunction] = BoundedTable()

    def _program(self, call: Call, target: Target) -> PureFunction:
        key = call, target, TABLE.generation
        return self._programs.obtain(key, lambda: PureFunction.build(self.snapshot, call, target))

    def check_example(self) -> None:
        """Raises now for what the model cannot do in JAX."""
        self._program(self.example, Target(default_platform()))

    def __call__(
        self,
        params: State,
        buffers: State,
        args: Any,
        kwargs: Any,
        draw_key: Callable[[], Array | None],
        modes: Modes,
    ) -> tuple[Any, State]:
        """The model's result, and the buffers that it updated. It draws a key only if it must."""
        snapshot, kwargs = self.snapshot, {**self.settings, **kwargs}
        args, kwargs = cache_arrays.packed(snapshot.model, (tuple(args), kwargs), self._cache_forms)
        state = {
            **self._ordered("params", params, snapshot.parameters),
            **self._ordered("buffers", buffers, snapshot.buffers),
        }
        arguments, structure = split_call(args, kwargs)
        specs = (
            *(self._like(array, self._state[name]) for name, array in state.items()),
            *self._argument_specs(args, kwargs),
        )
        inputs = list(map(_as_input, (*state.values(), *arguments), specs))
        mesh = mesh_of(inputs)
        target = Target(default_platform(), sharded=mesh is not None and mesh.size > 1)
        program = self._program(Call(specs, structure, modes), target)
        run: Callable[..., Any] = program.jitted
        count = program.result_count
        if mesh is not None and mesh.explicit_axes:
            run = with_auto_axes(run, mesh, inputs[len(state) :], count)
        values = run(inputs, draw_key() if program.is_random else None)
        updates = dict(zip(program.trace.updated_buffers, values[count:], strict=True))
        return program.trace.result.fill(values[:count]), updates

    def _ordered(self, kind: str, given: Any, names: Mapping[str, Any]) -> State:
        remedy = f"Pass the {kind} that to_jax returned, or a dict with their names and shapes."
        if not isinstance(given, Mapping):
            cause = f"{kind} must be a dict of arrays, and is a {type(given).__name__}."
            raise Error(explain(cause, user_line(), remedy))
        missing = [n for n in names if n not in given]
        unknown = [n for n in given if n not in names]
        if unknown:
            close = difflib.get_close_matches(str(unknown[0]), missing or names, n=1)
            cause = f"{kind} has {_listed(unknown)}, which the model does not."
            cause += f" Did you mean {close[0]!r}?" if close else ""
            raise Error(explain(cause, user_line(), remedy))
        if missing:
            raise Error(explain(f"{kind} lacks {_listed(missing)}.", user_line(), remedy))
        for name in names:
            shape, wanted = getattr(given[name], "shape", None), self._state[name].shape
            if shape != wanted:
                cause = f"{kind}[{name!r}] has the shape {shape}, and the model's is {wanted}."
                raise Error(explain(cause, user_line(), remedy))
        return {name: given[name] for name in names}

    def _argument_specs(self, args: Any, kwargs: Any) -> list[TensorSpec]:
        leaves = tree_util.tree_leaves_with_path((tuple(args), kwargs))
        return [self._like(x, self._examples.get(path)) for path, x in leaves if is_array(x)]

    def _like(self, array: Any, example: TensorSpec | None) -> TensorSpec:
        """The tensor that an array stands for. JAX's int32 is usually torch's int64."""
        if not all(isinstance(size, int) for size in array.shape):
            cause = f"This function cannot take the symbolic shape {array.shape}."
            raise Error(explain(cause, user_line(), "Use torch2xla.export with dynamic_shapes."))
        if isinstance(array, Tensor):
            dtype = array.dtype
        elif (dtype := TORCH_DTYPES.get(jax.dtypes.canonicalize_dtype(array.dtype))) is None:  # type: ignore[assignment]
            cause = f"torch has no dtype for an array of {array.dtype}."
            raise Error(explain(cause, user_line(), "Pass a key as rng_key=, and cast others."))
        if example is None:
            is_index = dtype == torch.int32 and not isinstance(array, Tensor)
            return self._spec(array.shape, torch.int64 if is_index else dtype, self.snapshot.device)
        is_index = (dtype, example.dtype) == (torch.int32, torch.int64)
        if is_index or jax_dtype(dtype) == jax_dtype(example.dtype):
            dtype = example.dtype
        return self._spec(array.shape, dtype, example.device)

    @staticmethod
    def _spec(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> TensorSpec:
        return TensorSpec(tuple(shape), dense_strides(shape), dtype, device)


def default_platform() -> str:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    platform = getattr(device, "platform", device) or jax.default_backend()
    return {"cpu": "cpu", "gpu": "cuda", "cuda": "cuda", "tpu": "tpu"}.get(platform, "any")


def _as_input(value: Any, spec: TensorSpec) -> Any:
    dtype = jax_dtype(spec.dtype)
    if isinstance(value, Tensor):
        value = to_array(value, "An argument")
    elif not isinstance(value, Array):
        return narrowed(np.asarray(value), dtype, "An argument")
    return value if value.dtype == dtype and not value.weak_type else value.astype(dtype)


def _name(path: Sequence[Any]) -> str:
    return ("args", "kwargs")[path[0].idx] + tree_util.keystr(tuple(path[1:]))


def _listed(names: Sequence[Any]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more
