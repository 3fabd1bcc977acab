"""Where a workload's time goes inside XLA: python -m benchmarks.profile WORKLOAD..."""

from __future__ import annotations

import argparse
import re
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax

from benchmarks.contenders import CONTENDERS, Run
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS

RUNS = 3


def kernel_times(run: Run) -> tuple[Counter[str], Counter[str]]:
    """Milliseconds and launches per run, for each XLA kernel."""
    times: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(RUNS):
                run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for line in (line for plane in profile.planes for line in plane.lines):
        started: dict[str, float] = {}
        for event in line.events:
            if "hlo_op" in dict(event.stats):
                times[event.name] += event.duration_ns / 1e6 / RUNS
                launches[event.name] += 1 / RUNS  # type: ignore[assignment]
    return times, launches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=[*WORKLOADS, *GPU_WORKLOADS])
    parser.add_argument("--contender", default="xla", choices=["xla", "xla-frozen"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--top", type=int, default=12)
    args = parser.parse_args()
    for name in args.workloads:
        workload = {**WORKLOADS, **GPU_WORKLOADS}[name]
        run = CONTENDERS[args.contender].prepare(workload, *workload.build(args.device))
        seconds = []
        for _ in range(8):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        print(f"{name}: {statistics.median(seconds[3:]) * 1e3:.1f} ms a run")
        by_kind: Counter[str] = Counter()
        for kernel, ms in kernel_times(run)[0].items():
            by_kind[re.sub(r"\.\d+|\.clone", "", kernel)] += ms
        for kind, ms in by_kind.most_common(args.top):
            print(f"  {ms:8.1f} ms  {kind}")


if __name__ == "__main__":
    main()
