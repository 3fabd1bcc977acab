"""The example jobs, whole: in eager, with an empty disk cache, and with a warm one."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_HOME

EXAMPLES = Path(__file__).parents[1] / "examples"
JOBS = {f"job-{name}": EXAMPLES / f"{name}.py" for name in ("embeddings", "lora", "chat")}


def measure_job(name: str, rounds: int) -> dict[str, dict[str, float]]:
    """The median of the seconds that the example reports, each run in a process of its own."""
    samples: dict[str, list[float]] = {"eager": [], "cold": [], "warm": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for how, seconds in samples.items():
                seconds.append(_run(JOBS[name], ["--eager"] if how == "eager" else [], cache))
    return {"job": {how: statistics.median(seconds) for how, seconds in samples.items()}}


def _run(script: Path, arguments: list[str], cache: str) -> float:
    environment = {**os.environ, "XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
    done = subprocess.run(
        [sys.executable, script, *arguments], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{script.name} failed:\n{done.stderr}")
    return float(re.findall(r"Total time: ([\d.]+) s", done.stdout)[-1])
