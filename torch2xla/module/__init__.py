"""`wrap`: a compiled model that behaves like the model."""

from torch2xla.module.api import unwrap, wrap

__all__ = ["unwrap", "wrap"]
