"""Converters from aten ops to JAX, in folders by family. Importing a module registers it."""

import importlib
import pkgutil

from torch2xla.converters.context import Context, Target
from torch2xla.converters.registry import TABLE, register_converter

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["TABLE", "Context", "Target", "register_converter"]
