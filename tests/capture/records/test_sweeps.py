"""A second process repeats the first one's results exactly, and uses the records that it left."""

import re

import pytest

from tests.capture.records.processes import in_new_process
from tests.models.zoo import ZOO

pytestmark = pytest.mark.slow
# torch numbers hooks as they are added, and tracing uses up numbers that a warm start does not.
EXPECTED = re.compile("in each process|_forward_hooks has changed")
SWEEPS = {
    **{f"zoo{i}": ("zoo", list(ZOO)[i::4]) for i in range(4)},
    **{f"random{i}": ("random_program", list(range(i, 200, 2))) for i in range(2)},
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_second_process(name, tmp_path):
    code = "from tests.capture.records.sweeps import *; main({}, {})".format(*SWEEPS[name])
    first, second = (in_new_process(code, tmp_path) for _ in range(2))
    faults = []
    for case, run in second.items():
        print(case, *run["traces"], sep="\n  ")
        if any(run[what] != first[case][what] for what in ("results", "xla_calls")):
            faults.append(f"{case} differs")
        faults += [f"{case}: {said}" for said in run["traces"] if not EXPECTED.search(said)]
    assert not faults, "\n".join(faults)
    assert sum(run["xla_calls"] > 0 for run in second.values()) > 0.9 * len(second)
    assert sum(not run["traces"] for run in second.values()) > 0.25 * len(second)
