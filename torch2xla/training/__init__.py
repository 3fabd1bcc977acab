"""Forward, backward, clipping and the optimizer's update as one XLA program."""

from torch2xla.training.step import train_step

__all__ = ["train_step"]
