"""to_flax and from_flax, which import Flax only when they are called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn


def to_flax(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
    """A `flax.nnx.Module` with the model's tree and copies of its weights.

    `module.write_back(model)` puts them into the torch model, which until then is untouched.
    """
    from torch2xla.interop.flax_module import TorchModel

    return TorchModel(model, args, kwargs)


def from_flax(nnx_module: Any) -> nn.Module:
    """A `torch.nn.Module` with copies of the Flax module's variables, which calls that module."""
    from torch2xla.interop.torch_module import FlaxModel

    return FlaxModel(nnx_module)
