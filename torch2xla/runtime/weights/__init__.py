"""Where each weight's current value is. Entry points need only the names below.

A device that torch cannot see may hold a newer value than a tensor does. PyTorch then raises at
any use of that tensor's memory, so a missing `fetch` is an error and never an old value.
"""

from torch2xla.runtime.weights.declaring import Trained, declare, placement_of
from torch2xla.runtime.weights.hooks import fetching_on_use, is_own_hook, sync
from torch2xla.runtime.weights.residence import (
    deferred,
    derive,
    fetch,
    fetch_all,
    keep_cache,
    keep_value,
    release,
)

__all__ = [
    "Trained",
    "declare",
    "deferred",
    "derive",
    "fetch",
    "fetch_all",
    "fetching_on_use",
    "is_own_hook",
    "keep_cache",
    "keep_value",
    "placement_of",
    "release",
    "sync",
]
