"""from_jax: a JAX function as a differentiable torch function."""

from __future__ import annotations

import functools
import traceback
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from torch2xla._compat._torch import pytree
from torch2xla._compat._torch.exporting import nonstrict_trace
from torch2xla.errors import Error, explain, summary, user_line
from torch2xla.graph.spec import NUMBER_TYPES
from torch2xla.interop.arrays import to_tensor
from torch2xla.interop.jax_op import Kernel
from torch2xla.interop.trees import CONSTANTS, Structure, split

_WIDE = (torch.float64, torch.complex128)

_functions: weakref.WeakValueDictionary[str, JaxFunction] = weakref.WeakValueDictionary()


def from_jax(jax_fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of tensors that calls `jax_fn` on arrays, with gradients from JAX.

    Arguments and results are pytrees. Leaves that are not tensors are passed as they are. Under
    the backend, the function becomes part of the surrounding XLA program.
    """
    if not callable(jax_fn):
        cause = f"from_jax needs a function, and got a {type(jax_fn).__name__}."
        raise Error(explain(cause, user_line(), "Pass a function of JAX arrays."))
    function = JaxFunction(jax_fn)

    @functools.wraps(jax_fn, assigned=("__name__", "__doc__"), updated=())
    def torch_fn(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            result = _call_in_graph(function.name, args, kwargs)
            # They are left only where Dynamo broke the graph and made the call itself.
            return pytree.tree_map(_unpacked, result, is_leaf=_is_packed)
        return function(args, kwargs)

    return torch_fn


@nonstrict_trace
def _call_in_graph(name: str, args: Any, kwargs: Any) -> Any:
    """Dynamo keeps this call whole, and AOTAutograd then finds one operator in it."""
    result = _functions[name](args, kwargs)
    return pytree.tree_map(lambda x: _Constant(x) if isinstance(x, CONSTANTS) else x, result)


@dataclass
class _Constant:
    """Dynamo takes only tensors from such a call, so other leaves travel in the structure."""

    value: Any


pytree.register_pytree_node(_Constant, lambda x: ([], x.value), lambda _, value: value)


def _is_packed(value: Any) -> bool:
    return isinstance(value, _Constant)


def _unpacked(value: Any) -> Any:
    return value.value if _is_packed(value) else value


class JaxFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.name, self.function = uuid.uuid4().hex, function
        self._variants: dict[Any, _Variant] = {}
        _functions[self.name] = self

    @torch.compiler.disable  # after a graph break, Dynamo would trace JAX itself
    def __call__(self, args: Any, kwargs: Any) -> Any:
        call = jax.tree.map(lambda x: NUMBER_TYPES.get(type(x), _same)(x), (args, kwargs))
        leaves, structure = split(call)
        tensors = [x if isinstance(x, Tensor) else _as_tensor(x) for x in leaves]
        x64 = jax.config.jax_enable_x64 or any(t.dtype in _WIDE for t in tensors)  # type: ignore[attr-defined]
        key = (structure, x64, tuple((t.ndim, t.dtype) for t in tensors))
        if key not in self._variants:
            self._variants.setdefault(key, _Variant(self.function, structure, x64))
        return self._variants[key](tensors)


class _Variant:
    """The function for one structure of arguments."""

    def __init__(self, function: Callable[..., Any], structure: Structure, x64: bool) -> None:
        results: list[Structure] = []

        def flat(*arrays: Array) -> list[Array]:
            args, kwargs = structure.fill(arrays)
            try:
                returned = function(*args, **kwargs)
            except Exception as error:
                raise _explained(error) from error
            values, result = split(returned)
            if results and results[0] != result:
                cause = "The JAX function returns another structure or constant at these shapes."
                raise Error(explain(cause, user_line(), "Return arrays, in a fixed structure."))
            results[:] = [result]
            return list(map(jnp.asarray, values))

        self._kernel, self._results = Kernel(flat, x64), results

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        values = self._kernel(tensors)
        return self._results[0].fill(values)


def _explained(error: Exception) -> Error:
    line = user_line("".join(traceback.format_tb(error.__traceback__)))
    remedy = "from_jax runs it under jax.jit, so check that jax.jit takes these arguments."
    return Error(explain(f"The JAX function failed: {summary(error)}", line, remedy))


def _same(value: Any) -> Any:
    return value


def _as_tensor(array: Any) -> Tensor:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        cause = "A JAX key cannot be passed through torch."
        remedy = "Pass a tensor of one integer, and call jax.random.key on it in the function."
        raise Error(explain(cause, user_line(), remedy))
    return to_tensor(array)
