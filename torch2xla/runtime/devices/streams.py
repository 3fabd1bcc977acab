"""Orders one call after the last, where torch's current stream has changed in between."""

from __future__ import annotations

from typing import Any

import torch

_last: dict[torch.device, Any] = {}


def follow_last_call(device: torch.device) -> None:
    """XLA may reuse a result's memory at once, and torch may not have copied it yet."""
    current = torch.cuda.current_stream(device)
    last, _last[device] = _last.get(device, current), current
    if last != current:
        current.wait_stream(last)
