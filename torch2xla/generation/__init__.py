"""Hugging Face `generate` on XLA. Imported only for a model that has it."""

from torch2xla.generation.wrapper import Generating

__all__ = ["Generating"]
