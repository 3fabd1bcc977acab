"""Times this checkout against an earlier commit: python -m benchmarks.against COMMIT [WORKLOAD...]

Each version has a process of its own, and the two take turns.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.timing import interleaved
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
# A line names a workload to prepare, or is empty, to run it once.
_SERVER = """
import sys, torch
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS
for line in sys.stdin:
    if name := line.strip():
        torch.compiler.reset()
        run = CONTENDERS["xla"].prepare(WORKLOADS[name], *WORKLOADS[name].build())
        run(), run()
    run()
    print(flush=True)
"""


@contextmanager
def _server(folder: Path, cache: str) -> Iterator[subprocess.Popen[bytes]]:
    environment = {**os.environ, "PYTHONPATH": str(folder), "XDG_CACHE_HOME": cache}
    command, pipe = [sys.executable, "-c", _SERVER], subprocess.PIPE
    with subprocess.Popen(command, 0, None, pipe, pipe, cwd=folder, env=environment) as server:
        yield server


def _ask(servers: list[subprocess.Popen[bytes]], line: str = "") -> None:
    for server in servers:
        server.stdin.write(f"{line}\n".encode())
    if not all(server.stdout.readline() for server in servers):
        sys.exit("A workload failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=10, help="of timing for each workload")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier, tempfile.TemporaryDirectory() as cache:
        archive = ["git", "archive", "--end-of-options", args.commit]
        files = subprocess.check_output(archive, cwd=ROOT)
        subprocess.run(["tar", "x"], input=files, cwd=earlier, check=True)
        with _server(Path(earlier), cache) as before, _server(ROOT, cache) as now:
            print(f"| Milliseconds | {args.commit} | Now | Ratio |\n| --- | --- | --- | --- |")
            for name in args.workloads:
                _ask([before, now], name)
                runs = {"before": partial(_ask, [before]), "now": partial(_ask, [now])}
                old, new = interleaved(runs, args.seconds).values()
                cells = (
                    f"{t['ms']:.1f} ±{(t['high'] - t['low']) / 2 / t['ms']:.0%}" for t in (old, new)
                )
                print("", name, *cells, f"{new['ms'] / old['ms']:.2f}", "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
