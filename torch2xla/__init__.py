"""Run unmodified PyTorch models on XLA."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from torch2xla._support import versions

if TYPE_CHECKING:
    from torch2xla._support.counters import stats
    from torch2xla.converters import register_converter
    from torch2xla.errors import Error, FallbackWarning
    from torch2xla.interop import export, export_generate, from_flax, from_jax, to_flax, to_jax
    from torch2xla.module import unwrap, wrap
    from torch2xla.runtime.weights import sync
    from torch2xla.tools.explanation import explain
    from torch2xla.tools.planning import plan
    from torch2xla.tools.warming import warm_up
    from torch2xla.training import train_step
    from torch2xla.training.trainer import Trainer

__all__ = [
    "Error",
    "FallbackWarning",
    "Trainer",
    "explain",
    "export",
    "export_generate",
    "from_flax",
    "from_jax",
    "plan",
    "register_converter",
    "stats",
    "sync",
    "to_flax",
    "to_jax",
    "train_step",
    "unwrap",
    "warm_up",
    "wrap",
]
if importlib.util.find_spec("transformers") is None:
    __all__.remove("Trainer")  # or `import *` and help() would need it

# Imported on first use, so that the backend does not pay for Flax, nor `--help` for torch.
_HOMES = {
    **dict.fromkeys(("Error", "FallbackWarning"), "errors"),
    "register_converter": "converters",
    "stats": "_support.counters",
    "explain": "tools.explanation",
    "plan": "tools.planning",
    **dict.fromkeys(("export", "from_flax", "from_jax", "to_flax", "to_jax"), "interop"),
    "export_generate": "interop",
    **dict.fromkeys(("unwrap", "wrap"), "module"),
    "sync": "runtime.weights",
    "train_step": "training",
    "Trainer": "training.trainer",
    "warm_up": "tools.warming",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


versions.warn_if_untested()
