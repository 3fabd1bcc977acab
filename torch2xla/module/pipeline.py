"""A wrapped pipeline of diffusers or transformers.

Like a module's wrapper, it is of a subclass and shares the original's `__dict__`. The pipeline's
own code runs in Python, and each model that it gets from `self` is wrapped on the way.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from torch2xla._compat._torch.dynamo import OptimizedModule
from torch2xla.capture.dynamo.compiler import Compiler
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.module.wrapper import Wrapper, wrapper_for

# By name, so that neither library has to be imported.
_BASES = {
    ("diffusers", "DiffusionPipeline"),
    ("diffusers", "ModularPipeline"),
    ("transformers", "Pipeline"),
}
# Methods from these modules load, edit, move and save models, and run none. Given wrappers, some
# would store them in the original: LoRA keeps each layer that it replaces.
_HOUSEKEEPING = (
    "diffusers.loaders.",
    "diffusers.pipelines.pipeline_utils",
    "diffusers.modular_pipelines.modular_pipeline",
)
_SLOTS = ("__wrapped__", "_xla_compiler")

_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def is_pipeline(value: Any) -> bool:
    names = ((str(c.__module__).partition(".")[0], c.__name__) for c in type(value).__mro__)
    return not _BASES.isdisjoint(names)


class WrappedPipeline:
    __slots__ = ()
    __wrapped__: Any
    _xla_compiler: Compiler

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keeps the subclass out of any registry that the pipeline's class maintains."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` builds a plain pipeline."""
        return cls.__bases__[1](*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name in _SLOTS or name.startswith("__") or is_dynamo_compiling():
            return value
        if isinstance(value, nn.Module):
            # One that the user has compiled keeps its own options.
            is_compiled = isinstance(value, OptimizedModule)
            return value if is_compiled else wrapper_for(value, self._xla_compiler)
        if isinstance(value, MethodType) and value.__self__ is self:
            is_housekeeping = (value.__module__ or "").startswith(_HOUSEKEEPING)
            return _on_original(self, value.__func__) if is_housekeeping else value
        if is_pipeline(value) and not isinstance(value, WrappedPipeline):
            return wrap_pipeline(value, self._xla_compiler)  # a stage of a combined pipeline
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Wrapper | WrappedPipeline) and (
            value._xla_compiler is self._xla_compiler
        ):
            value = value._orig_mod if isinstance(value, Wrapper) else value.__wrapped__
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore_pipeline, (self.__wrapped__, self._xla_compiler.settings.to_plain())

    def __copy__(self) -> Any:
        return wrap_pipeline(copy.copy(self.__wrapped__), Compiler(self._xla_compiler.settings))


def wrap_pipeline(pipeline: Any, compiler: Compiler) -> Any:
    cls = type(pipeline)
    wrapper: Any = object.__new__(_classes.get(id(cls)) or _make_class(cls))
    state = (*zip(_SLOTS, (pipeline, compiler), strict=True), ("__dict__", pipeline.__dict__))
    for name, value in state:
        object.__setattr__(wrapper, name, value)
    return wrapper


def restore_pipeline(pipeline: Any, stored: dict[str, Any]) -> Any:
    """Pickles name this function, so it must keep its place and its parameters."""
    return wrap_pipeline(pipeline, Compiler(Settings.from_plain(stored)))


def _on_original(wrapper: WrappedPipeline, function: Callable[..., Any]) -> MethodType:
    @functools.wraps(function)
    def method(self: WrappedPipeline, /, *args: Any, **kwargs: Any) -> Any:
        result = function(self.__wrapped__, *args, **kwargs)
        return self if result is self.__wrapped__ else result

    return MethodType(method, wrapper)


def _make_class(cls: type) -> type:
    members = {
        "__slots__": _SLOTS,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
    }
    return _classes.setdefault(id(cls), type(cls)(cls.__name__, (WrappedPipeline, cls), members))
