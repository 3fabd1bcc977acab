"""Compiles random programs, and compares them with eager.

A run resumes from its folder's log, as long as the source is the same.
"""

import argparse
import gc
import logging
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass
from operator import itemgetter
from pathlib import Path

from tests.conformance.log import ROOT, Log, source_digest
from tests.conformance.workers import run_workers

CPU_SECONDS_PER_PROGRAM = 120
FAILING = ("wrong", "error", "crash")


def current_source():
    return source_digest(Path(__file__).parent.glob("*.py"))


def seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end) if end else int(first) + 1)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("seeds", nargs="*", type=seed_range, default=[range(2000)], help="such as 17 or 0:2000")
    add("--jobs", type=int, default=1, help="how many processes share the work")
    add("--rerun", action="store_true", help="repeat programs that the log already holds")
    add("--show", action="store_true", help="print each program as a script, and run nothing")
    add("--folder", type=Path, default=ROOT / "build" / "fuzz", help="where the log is kept")
    return parser.parse_args()


@dataclass
class Sweep:
    seeds: list[int]
    jobs: int
    log: Log
    # Records from before this time do not count.
    since: float

    def records(self):
        latest = self.log.latest(itemgetter("seed"))
        return {s: latest[s] for s in self.seeds if s in latest and latest[s]["time"] >= self.since}

    def work(self, job, begin):
        from tests.fuzz.check import check
        from tests.fuzz.generate import generate

        if current_source() != self.log.source:
            sys.exit("The source changed during the run.")
        done = self.records()
        logging.disable(logging.CRITICAL)
        for seed in (seed for seed in self.seeds[job :: self.jobs] if seed not in done):
            # Frozen objects are skipped by collections, which would otherwise walk the libraries.
            gc.collect()
            gc.freeze()
            begin((seed, ""), CPU_SECONDS_PER_PROGRAM)
            begun, program = time.process_time(), generate(seed)
            begin((seed, program.script()), CPU_SECONDS_PER_PROGRAM)
            verdict = asdict(check(program.function(), program.inputs, program.order))
            self.record(job, seed, program.script(), verdict, time.process_time() - begun)

    def record_crash(self, job, item):
        self.record(job, *item, {"status": "crash", "detail": "The process died or hung."}, 0)

    def record(self, job, seed, script, verdict, seconds):
        record = {"seed": seed, "seconds": seconds, **verdict}
        if verdict["status"] != "pass":
            record["script"] = script
            print(f"seed {seed}: {verdict['status']}", flush=True)
        self.log.append(f"job-{job}", [record])


def summary(records):
    statuses = Counter(record["status"] for record in records)
    sharing = [record["shared"] for record in records if record.get("shared") is not None]
    return (
        f"{len(records)} programs in {sum(record['seconds'] for record in records):.0f} CPU "
        f"seconds: {statuses['pass']} match eager on XLA, "
        f"{sum(statuses[status] for status in FAILING)} fail.\n"
        f"Set apart: aot_eager gets {statuses['stock wrong']} wrong too, "
        f"and cannot run {statuses['stock error']}.\n"
        f"{sum(sharing)} of {len(sharing)} with several sizes share one program between them."
    )


def show(seeds):
    from tests.fuzz.generate import generate

    for seed in seeds:
        print(f"# Seed {seed}\n{generate(seed).script()}")


def main():
    options = parse_arguments()
    seeds = sorted({seed for seeds in options.seeds for seed in seeds})
    if options.show:
        return show(seeds)
    log = Log(options.folder, current_source())
    sweep = Sweep(seeds, options.jobs, log, since=time.time() if options.rerun else 0)
    run_workers(sweep.work, sweep.record_crash, options.jobs)
    records = list(sweep.records().values())
    failed = [record for record in records if record["status"] in FAILING]
    for record in failed:
        print("\n# FAILED seed {seed}, {status}: {detail}\n{script}".format(**record))
    print(summary(records))
    sys.exit(1 if failed or not seeds or len(records) < len(seeds) else 0)
