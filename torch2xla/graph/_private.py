"""Private torch names that the passes for recurrent layers and checkpointing need."""

import torch

transforms_active = torch._C._are_functorch_transforms_active
