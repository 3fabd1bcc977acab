"""Runs op_db and module_db through the backend, and compares the results with eager's.

A run resumes from its folder's log. Shards that share a folder add up to one result.
"""

import argparse
import gc
import logging
import multiprocessing
import signal
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

from tests.conformance import report, results

ROOT = Path(__file__).parents[2]
CPU_SECONDS_PER_ENTRY = 300


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="entries, as patterns: 'linalg.*' 'module:*'")
    add("--checks", type=lambda s: s.split(","), help="dtypes, gradient, noncontiguous")
    add("--shard", default="1/1", help="2/4 runs the second quarter of the entries")
    add("--seed", type=int, default=0, help="chooses the samples and their values")
    add("--all-samples", action="store_true", help="run every sample, which takes hours")
    add("--rerun", choices=["failed", "all"], help="repeat checks that the log already holds")
    add("--folder", type=Path, default=ROOT / "build" / "conformance", help="where the log is kept")
    add("--docs", action="store_true", help="write docs/operators.md from the log")
    return parser.parse_args()


def selected(options, name, check):
    wanted = not options.checks or check in options.checks
    return wanted and any(fnmatchcase(name, pattern) for pattern in options.names)


def pending(options, record, started):
    if record is None:
        return True
    if record["time"] >= started:
        return False
    if (record["seed"], record["all_samples"]) != (options.seed, options.all_samples):
        return True
    if record["status"] == "crash" or options.rerun == "all":  # an interrupted run looks the same
        return True
    return options.rerun == "failed" and results.problem(record) is not None


def work(options, started):
    from tests.conformance.check import check_entry
    from tests.conformance.samples import entries

    shard, shards = map(int, options.shard.split("/"))
    log, done = options.folder / f"{shard}-of-{shards}.jsonl", results.load(options.folder)
    run = {"seed": options.seed, "all_samples": options.all_samples}
    share = list(entries().items())[shard - 1 :: shards]
    gc.freeze()  # Dynamo collects garbage after each graph, and the databases are large
    logging.disable(logging.ERROR)
    for name, entry in share:
        checks = [c for c in entry.checks() if selected(options, name, c)]
        checks = [c for c in checks if pending(options, done.get((name, c)), started)]
        if not checks:
            continue
        # These stand unless this process lives to write better ones.
        crash = {"entry": name, "status": "crash", "samples": 0, "random": 0, "time": time.time()}
        results.append(log, [crash | run | {"check": check} for check in checks])
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_ENTRY * (1 + 20 * options.all_samples))
        begun = time.process_time()
        records = check_entry(entry, checks, options.seed, options.all_samples)
        results.append(log, [record | run | {"time": time.time()} for record in records])
        failed = " ".join(record["check"] for record in records if results.problem(record))
        print(
            f"{name} ({time.process_time() - begun:.1f} s) {failed and 'FAILED'} {failed}",
            flush=True,
        )


def main():
    options, started = parse_arguments(), time.time()
    while True:
        worker = multiprocessing.get_context("spawn").Process(target=work, args=(options, started))
        logged = results.load(options.folder)
        worker.start()
        worker.join()
        records = results.load(options.folder)
        if worker.exitcode == 0:
            break
        if records == logged:
            sys.exit("The worker stopped before it reached an entry.")
    chosen = {key: record for key, record in records.items() if selected(options, *key)}
    problems = {key: why for key, record in chosen.items() if (why := results.problem(record))}
    for (name, check), why in problems.items():
        print(f"FAILED {name} [{check}] {why}")
    print(report.summary(chosen.values()))
    if options.docs:
        (ROOT / "docs" / "operators.md").write_text(report.page(list(records.values())))
    sys.exit(1 if problems or not chosen else 0)
