"""Bridges between PyTorch and JAX, in both directions."""

from torch2xla.interop.exporting import export, export_generate
from torch2xla.interop.flax_bridge import from_flax, to_flax
from torch2xla.interop.jax_function import to_jax
from torch2xla.interop.torch_function import from_jax

__all__ = ["export", "export_generate", "from_flax", "from_jax", "to_flax", "to_jax"]
