"""Private torch names for keeping ops whole while tracing."""

import torch
from torch._dispatch.python import no_python_dispatcher

__all__ = ["no_python_dispatcher", "transforms_active"]

transforms_active = torch._C._are_functorch_transforms_active
