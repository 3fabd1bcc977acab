"""A sweep outlives its workers."""

import os
from dataclasses import dataclass
from operator import itemgetter
from unittest import mock

from tests.conformance.log import Log
from tests.conformance.workers import run_workers


@dataclass
class CrashingSweep:
    log: Log

    def statuses(self):
        return {item: r["status"] for item, r in self.log.latest(itemgetter("item")).items()}

    def work(self, job, begin):
        for item in sorted(set(range(job, 6, 2)) - set(self.statuses())):
            begin(item, 60)
            if item == 2:
                os._exit(1)
            self.log.append(job, [{"item": item, "status": "pass"}])

    def record_crash(self, job, item):
        self.log.append(job, [{"item": item, "status": "crash"}])


def test_only_the_item_that_crashed_is_lost(tmp_path):
    sweep = CrashingSweep(Log(tmp_path, "source"))
    with mock.patch.dict(os.environ):
        run_workers(sweep.work, sweep.record_crash, jobs=2)
    assert sweep.statuses() == dict.fromkeys(range(6), "pass") | {2: "crash"}
