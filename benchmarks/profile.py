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
from benchmarks.workloads import ALL_WORKLOADS

RUNS = 3


def kernel_times(run: Run) -> Counter[str]:
    """Milliseconds per run for each kind of XLA kernel, on the thread that started it."""
    times: Counter[str] = Counter()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(RUNS):
                run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for event in (e for plane in profile.planes for line in plane.lines for e in line.events):
        if "hlo_op" in dict(event.stats):
            times[re.sub(r"\.\d+|\.clone", "", event.name)] += event.duration_ns / 1e6 / RUNS
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=ALL_WORKLOADS)
    parser.add_argument("--contender", default="xla", choices=["xla", "xla-frozen"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--top", type=int, default=12)
    args = parser.parse_args()
    for name in args.workloads:
        workload = ALL_WORKLOADS[name]
        run = CONTENDERS[args.contender].prepare(workload, *workload.build(args.device))
        seconds = []
        for _ in range(8):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        print(f"{name}: {statistics.median(seconds[3:]) * 1e3:.1f} ms a run")
        for kind, ms in kernel_times(run).most_common(args.top):
            print(f"  {ms:8.1f} ms  {kind}")


if __name__ == "__main__":
    main()
