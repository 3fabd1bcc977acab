"""Hugging Face's Trainer, with each step run by `train_step`."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError("torch2xla.Trainer needs transformers.\nRun: pip install 'torch2xla[hf]'")

from torch2xla.training.trainer.trainer import Trainer

__all__ = ["Trainer"]
