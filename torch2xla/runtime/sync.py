"""A model that was saved whole after training on a device names its hooks by this module."""

from torch2xla.runtime.weights.hooks import FetchHook, _fetch_before_loading

__all__ = ["FetchHook", "_fetch_before_loading"]
