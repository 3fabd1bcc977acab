"""Converters from aten ops to JAX, one module per family. Importing a module registers it."""

import importlib
import pkgutil

from torch2xla.converters.context import Context, Target
from torch2xla.converters.registry import TABLE, register_converter

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["TABLE", "Context", "Target", "register_converter"]
