"""Runs a sweep in worker processes, and starts another where one crashes or hangs."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

_SPAWN = multiprocessing.get_context("spawn")


def run_workers(work, record_crash, jobs):
    """Calls `work(job, begin)` in a process for each job.

    `work` calls `begin(item, cpu_seconds)` before each item. If its process dies or overruns,
    `record_crash(job, item)` is called and `work` starts again, so it must skip what is logged.
    """
    # Read as torch2xla is imported: any padding that reaches a result is then NaN or a bad index.
    os.environ["TORCH2XLA_POISON_PADDING"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda job: _supervise(work, record_crash, job), range(jobs)))


def _supervise(work, record_crash, job):
    while True:
        receiver, sender = _SPAWN.Pipe(duplex=False)
        worker = _SPAWN.Process(target=_work, args=(work, job, sender), daemon=True)
        worker.start()
        sender.close()
        item = None
        with receiver, suppress(EOFError):
            while True:
                item = receiver.recv()
        worker.join()
        if worker.exitcode in (0, -signal.SIGINT):
            return
        if item is None:
            sys.exit("A worker stopped before it reached its first item.")
        record_crash(job, item)


def _work(work, job, sender):
    def begin(item, cpu_seconds):
        sender.send(item)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that an interrupt is not taken for a crash
    work(job, begin)
