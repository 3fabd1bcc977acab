"""Hugging Face `generate` on XLA. Imported only for a model that has it."""

from torch2xla.generation.wrapper import GenerationWrapper

__all__ = ["GenerationWrapper"]
