"""One torch operator that calls any JAX function: eagerly, or inlined in an XLA program."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from torch2xla.compiler.targets.discovery import home_device, jax_device
from torch2xla.converters import Context
from torch2xla.converters.dtypes import JAX_DTYPES, TORCH_DTYPES, jax_dtype
from torch2xla.converters.registry import converter
from torch2xla.errors import Error, explain, user_line
from torch2xla.graph.spec import describe
from torch2xla.interop.arrays import check_representable, to_numpy
from torch2xla.interop.result_shapes import result_shapes
from torch2xla.runtime import memory

_kernels: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()


class Kernel:
    """A JAX function from arrays to a list of arrays, under a name that a graph can hold."""

    def __init__(
        self, function: Callable[..., list[Array]], x64: bool, gradient_of: Sequence[int] = ()
    ) -> None:
        # Unique across processes, so that no cache takes one function for another.
        self.name = uuid.uuid4().hex
        self.function, self.x64 = function, x64
        # For a backward function, the inputs whose shapes its results have.
        self.gradient_of = gradient_of
        self.jitted = jax.jit(function)
        self._gradients: dict[Any, Kernel] = {}
        _kernels[self.name] = self

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return call_jax(self.name, list(tensors))

    def gradient(self, inputs: tuple[bool, ...], outputs: tuple[bool, ...]) -> Kernel:
        """Takes the inputs and the marked outputs' gradients, and gives the marked inputs'."""
        function = self.function

        def backward(*arrays: Array) -> list[Array]:
            primals, given = arrays[: len(inputs)], arrays[len(inputs) :]

            def marked(*varied: Array) -> list[Array]:
                rest = iter(varied)
                pairs = zip(primals, inputs, strict=True)
                results = function(*(next(rest) if wanted else x for x, wanted in pairs))
                return _only(results, outputs)

            # For complex numbers, torch's gradients are the conjugates of JAX's.
            pull_back = jax.vjp(marked, *_only(primals, inputs))[1]
            return list(map(jnp.conj, pull_back(list(map(jnp.conj, given)))))

        if (inputs, outputs) not in self._gradients:
            kernel = Kernel(backward, self.x64, _only(range(len(inputs)), inputs))
            self._gradients.setdefault((inputs, outputs), kernel)
        return self._gradients[inputs, outputs]


def _only(values: Sequence[Any], marks: Sequence[bool]) -> list[Any]:
    return [value for value, mark in zip(values, marks, strict=True) if mark]


def _kernel(name: str) -> Kernel:
    if (kernel := _kernels.get(name)) is None:
        cause = "This graph calls a JAX function that no longer exists."
        remedy = "Keep a reference to what from_jax returned for as long as it is in use."
        raise Error(explain(cause, user_line(), remedy))
    return kernel


@torch.library.custom_op("torch2xla::call_jax", mutates_args=())
def call_jax(name: str, tensors: list[Tensor]) -> list[Tensor]:
    kernel, device = _kernel(name), home_device(map(describe, tensors))
    with jax.enable_x64(kernel.x64), jax.default_device(jax_device(device)):
        arrays = [_borrowed(tensor.detach(), device) for tensor in tensors]
        results = jax.block_until_ready(kernel.jitted(*arrays))
    taken = {tensor.data_ptr() for tensor in tensors}
    owned = []
    for array in results:
        tensor = memory.to_tensor(array, device)
        # JAX may hand back an input, or one array twice.
        owned.append(tensor.clone() if tensor.data_ptr() in taken else tensor)
        taken.add(tensor.data_ptr())
    return owned


def _borrowed(tensor: Tensor, device: torch.device) -> Any:
    check_representable(tensor, "An argument")
    if jax_dtype(tensor.dtype) != JAX_DTYPES[tensor.dtype]:
        return to_numpy(tensor, "An argument")
    shareable = memory.is_shareable(tensor, device)
    return memory.alias(tensor) if shareable else memory.copy_in(tensor, device)


@call_jax.register_fake
def _(name: str, tensors: list[Tensor]) -> list[Tensor]:
    kernel, device = _kernel(name), home_device(map(describe, tensors))
    if kernel.gradient_of:
        return [tensors[i].new_empty(tensors[i].shape, device=device) for i in kernel.gradient_of]
    with jax.enable_x64(kernel.x64):
        results = result_shapes(kernel.jitted, tensors)
    return [torch.empty(shape, dtype=TORCH_DTYPES[t], device=device) for shape, t in results]


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    name, tensors = inputs
    ctx.kernel = _kernel(name)
    ctx.inputs = tuple(tensor.requires_grad for tensor in tensors)
    ctx.outputs = tuple(t.is_floating_point() or t.is_complex() for t in output)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[None, list[Tensor | None]]:
    gradient = ctx.kernel.gradient(ctx.inputs, ctx.outputs)
    found = iter(gradient([*ctx.saved_tensors, *_only(grads, ctx.outputs)]))
    return None, [next(found) if wanted else None for wanted in ctx.inputs]


call_jax.register_autograd(_backward, setup_context=_save)


@converter(torch.ops.torch2xla.call_jax.default)
def _inline(ctx: Context, name: str, arrays: list[Array]) -> list[Array]:
    kernel = _kernel(name)
    # Programs are lowered in 64-bit mode, where the function would pick other dtypes than eagerly.
    x64 = kernel.x64 and jax.config.jax_enable_x64  # type: ignore[attr-defined]
    with jax.enable_x64(x64):
        dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) for x in arrays]
    for x, dtype in zip(arrays, dtypes, strict=True):
        if x.dtype != dtype:
            fits = (x >= jnp.iinfo(dtype).min) & (x <= jnp.iinfo(dtype).max)
            ctx.check(fits, Error, f"An argument of a JAX function does not fit {dtype}.")
    arrays = [x.astype(dtype) for x, dtype in zip(arrays, dtypes, strict=True)]
    with jax.enable_x64(x64):
        return kernel.function(*arrays)
