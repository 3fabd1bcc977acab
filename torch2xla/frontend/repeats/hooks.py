"""The subclasses through which the objects of one trace report to its watcher."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch2xla._compat._torch import variables as vt

# Dynamo compiles one frame at a time, under its lock.
_watcher: Any = None

# What Dynamo asks of a cache's variable to tell its class, or to look `update` up.
_NOT_CONTENTS = frozenset(
    """
    __class__ __dict__ _nonvar_fields is_constant_none is_python_constant is_realized is_tensor
    lookup_tp_getset_member _lookup_tp_table mutation_type python_type realize set_name_hint source
    set_source_location source_location tp_getattro_impl unwrap value_type
    """.split()  # noqa: SIM905
)


def attach(watcher: Any) -> None:
    global _watcher
    _watcher = watcher
    watcher.output.side_effects.__class__ = _SideEffects


@contextmanager
def detached_afterwards() -> Iterator[None]:
    global _watcher
    outer = _watcher
    try:
        yield
    finally:
        _watcher = outer


@contextmanager
def watching(caches: list[Any]) -> Iterator[None]:
    plain = [cache for cache in caches if type(cache) is vt.UserDefinedObjectVariable]
    if any(type(cache) not in (vt.UserDefinedObjectVariable, _Cache) for cache in caches):
        _watcher.note_cache_read()
    for cache in plain:
        cache.__class__ = _Cache
    try:
        yield
    finally:
        for cache in plain:
            cache.__class__ = vt.UserDefinedObjectVariable


class _SideEffects(vt.SideEffects):
    def _track_obj(self, item: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if type(variable) in _MODULES:
            variable.__class__ = _MODULES[type(variable)]
        return super()._track_obj(item, variable, *args, **kwargs)

    def check_allowed_side_effect(self, item: Any) -> bool:
        if _watcher is not None:
            _watcher.note_mutation(item)
        return super().check_allowed_side_effect(item)

    def load_attr(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        if type(item) is _Cache:
            _watcher.note_cache_read()
        return super().load_attr(item, *args, **kwargs)


class _Module:
    @property
    def value(self) -> Any:
        value = self.__dict__["value"]
        for recording in _watcher.open if _watcher else ():
            recording.touched.add(id(value))
        return value

    @value.setter
    def value(self, value: Any) -> None:
        self.__dict__["value"] = value

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        read = partial(super().call_function, tx, args, kwargs)  # type: ignore[misc]
        return _watcher.call(tx, self, args, kwargs, read)


_MODULES = {
    kind: types.new_class(kind.__name__, (_Module, kind))
    for kind in (vt.UnspecializedNNModuleVariable, vt.UnspecializedBuiltinNNModuleVariable)
}


class _Cache(vt.UserDefinedObjectVariable):
    def __getattribute__(self, name: str) -> Any:
        if name not in _NOT_CONTENTS and sys._getframe(1).f_code.co_name != "call_isinstance":
            _watcher.note_cache_read()
        return super().__getattribute__(name)

    def tp_getattro_impl(self, tx: Any, name: str) -> Any:
        if name == "update" and not _watcher.is_updating:
            return _Update(self)
        _watcher.note_cache_read()
        return super().tp_getattro_impl(tx, name)


class _Update(vt.VariableTracker):
    def __init__(self, cache: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cache = cache

    def python_type(self) -> type:
        return types.MethodType

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        return _watcher.update(tx, self.cache, args, kwargs)[0]
