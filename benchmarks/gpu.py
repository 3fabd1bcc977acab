"""The GPU tests and the benchmark against Inductor, within a time limit and with no network.

Compiling takes most of the time, and is work for the host. So the tests and several workloads
compile side by side, each in a process, and are timed in turn once all have fallen quiet.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import measure, report
from benchmarks.run import SUITES
from benchmarks.workloads import ALL_WORKLOADS

NAMES, CONTENDERS = SUITES["gpu"]
# Of a wave's time, what is kept for timing each workload.
_TIMING_SECONDS = 15
# The first wave has the tests, and so counts as this many.
_FIRST_WAVE = 1.5


class Lane:
    """One workload's process."""

    def __init__(self, setup: measure.Setup, seconds: float) -> None:
        processes = multiprocessing.get_context("spawn")
        self._pipe, theirs = processes.Pipe()
        self._process = processes.Process(target=_measure, args=(theirs, setup, seconds))
        self._process.start()
        theirs.close()

    def answer(self, deadline: float) -> Any:
        """None if it has failed or is late, and is then ended."""
        try:
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
        except EOFError:
            pass
        self.end()
        return None

    def timings(self, deadline: float) -> Any:
        with suppress(BrokenPipeError):  # it has died meanwhile
            self._pipe.send(True)
        return self.answer(deadline)

    def end(self, patience: float = 0) -> None:
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def _measure(pipe: Connection, setup: measure.Setup, seconds: float) -> None:
    def wait_for_turn() -> None:
        pipe.send(True)
        pipe.recv()

    pipe.send(measure.steady(setup, CONTENDERS, seconds, wait_for_turn))


def run_wave(names: list[str], tests: Any, deadline: float, args: Any) -> dict[str, Any]:
    """The results of the workloads that ended in time. `tests` is a process to wait for."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        setups = (measure.Setup(name, args.device, False, f"{folder}/{name}") for name in names)
        lanes = {setup.workload: Lane(setup, args.seconds) for setup in setups}
        try:
            quiet = deadline - _TIMING_SECONDS * len(names)
            ready = [name for name, lane in lanes.items() if lane.answer(quiet)]
            _finish(tests, quiet)
            timings = {name: lanes[name].timings(deadline) for name in ready}
        finally:
            for lane in lanes.values():
                lane.end(patience=3)
    return {name: {"steady": found} for name, found in timings.items() if found}


def _finish(tests: subprocess.Popen[bytes], deadline: float) -> None:
    try:
        tests.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        tests.kill()
        tests.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"by default: {', '.join(NAMES)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--tests", default="tests/gpu", help="the tests to run")
    parser.add_argument("--limit", type=float, default=560, help="seconds for everything")
    parser.add_argument("--seconds", type=float, default=4, help="of timing for each workload")
    parser.add_argument("--output", type=Path, default=Path("build/gpu"))
    args = parser.parse_args()
    names, start = args.only or NAMES, time.monotonic()
    if unknown := set(names) - set(ALL_WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. `torch2xla doctor` says why.")

    os.environ["HF_HUB_OFFLINE"] = "1"
    # Each contender has its own optimizer state, so a training workload fills the card.
    alone = [name for name in names if ALL_WORKLOADS[name].kind == "train"]
    waves = [[name for name in names if name not in alone], *([name] for name in alone)]
    tests = subprocess.Popen([sys.executable, "-m", "pytest", "-m", "", "--tb=short", args.tests])
    results: dict[str, Any] = {}
    try:
        for number, wave in enumerate(waves):
            share = (_FIRST_WAVE + number) / (_FIRST_WAVE + len(alone))
            results |= run_wave(wave, tests, start + args.limit * share, args)
    finally:
        _finish(tests, 0)

    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    problems = [f"{name} failed or ran out of time" for name in names if name not in results]
    problems += ["The tests failed or ran out of time"] * bool(tests.returncode)
    print(report.tables(results) if results else "", *problems, sep="\n")
    print(f"Took {time.monotonic() - start:.0f} s.")
    return 1 if problems or report.mismatches(results) else 0


if __name__ == "__main__":
    sys.exit(main())
