"""Which releases of torch and JAX this one has been tested on."""

from __future__ import annotations

import re
import warnings
from importlib import metadata

NEWEST_TESTED = {"torch": (2, 16), "jax": (0, 12)}


def warn_if_untested() -> None:
    """It reads package metadata, so that it speaks before an import can fail."""
    untested = []
    for package, newest in NEWEST_TESTED.items():
        for installed in list(metadata.distributions(name=package))[:1]:
            if tuple(map(int, re.findall(r"\d+", installed.version)[:2])) > newest:
                tested = ".".join(map(str, newest))
                untested.append(f"{package} {installed.version} (only up to {tested})")
    if untested:
        warnings.warn(
            f"torch2xla has not been tested with {' or '.join(untested)}, and goes on. "
            "Run `torch2xla check`, and upgrade torch2xla if that fails.",
            stacklevel=2,
        )
