"""Private JAX names, and the differences between supported JAX versions."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import config, hardware_utils, lib, source_info_util, xla_bridge
from jax._src.interpreters import pxla
from jax._src.interpreters.partial_eval import dce_jaxpr
from jax._src.xla_bridge import backends_are_initialized as has_started
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params
from jaxlib import _jax as native

__all__ = ["has_started"]

# Unlike jax.dlpack.from_dlpack, these keep 64-bit dtypes whatever the user's settings, and take
# 7 microseconds in place of 110.
to_dlpack_capsule = native.buffer_to_dlpack_managed_tensor


def from_dlpack_capsule(capsule: Any, device: jax.Device, stream: int | None) -> jax.Array:
    return native.dlpack_managed_tensor_to_buffer(capsule, device, stream, False)


has_nvidia_gpu = hardware_utils.has_visible_nvidia_gpu


def is_compile_only(device: jax.Device) -> bool:
    return isinstance(device.client, native.CompileOnlyPyClient)


def cudnn_version() -> int | None:
    """Of the library that XLA loads, which may not be torch's."""
    return None if lib.cuda_versions is None else lib.cuda_versions.cudnn_get_version()


def register_cuda_plugin() -> None:
    """Also if JAX has started, and dropped the plugin because it found no card."""
    xla_bridge._discover_and_register_pjrt_plugins()
    if "cuda" in xla_bridge._topology_factories:
        return
    plugins = pkgutil.iter_modules(importlib.import_module("jax_plugins").__path__)
    names = [plugin.name for plugin in plugins if plugin.name.startswith("xla_cuda")]
    if not names:
        raise ImportError("no package provides jax_plugins.xla_cuda13 or xla_cuda12")
    importlib.import_module(f"jax_plugins.{max(names)}").initialize()
    for callback in xla_bridge._plugin_callbacks:
        callback(c_api=xla_bridge._backend_factories["cuda"].c_api)


@contextmanager
def short_locations() -> Iterator[None]:
    """Leaves our own Python frames out of lowered programs, where they only cost time."""
    with config.traceback_in_locations_limit(0):
        yield


def lower(traced: jax.stages.Traced) -> jax.stages.Lowered:
    lowered = traced.lower()
    # In JAX 0.12 this cache's entry holds its own weak key, and so the program, for good.
    pxla._dce_jaxpr.evict_weakref(traced.jaxpr)
    return lowered


def last_output_only(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The part of a traced function that computes its last output, with the same inputs."""
    wanted = [False] * (len(closed.out_avals) - 1) + [True]
    return ClosedJaxpr(dce_jaxpr(closed.jaxpr, wanted, instantiate=True)[0], closed.consts)


def interpret(closed: ClosedJaxpr, apply: Callable[..., Any], *args: Any) -> list[Any]:
    """Evaluates each equation by `apply(equation, bind, args)`, given `bind(args, params)`."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:

        def bind(args: list[Any], params: Any, equation: Any = equation) -> Any:
            primitive = equation.primitive
            names = source_info_util.current_name_stack() + equation.source_info.name_stack
            with source_info_util.set_name_stack(names), equation.ctx.manager:
                return primitive.bind(*args, **primitive.get_bind_params(params))

        result = apply(equation, bind, list(map(read, equation.invars)))
        results = result if equation.primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def primitive_names(jaxpr: Any) -> set[str]:
    names = {equation.primitive.name for equation in jaxpr.eqns}
    inner = (body for equation in jaxpr.eqns for body in jaxprs_in_params(equation.params))
    return names.union(*map(primitive_names, inner))
