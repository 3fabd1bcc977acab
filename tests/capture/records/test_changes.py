"""After any change, a second process gives eager's answer. With none, it traces nothing."""

import pytest

from tests.capture.records.changes import PROGRAMS, RECORDED
from tests.capture.records.processes import in_new_process
from torch2xla._compat._torch import IS_BEFORE_2_14


@pytest.fixture(scope="module")
def second_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    cache = tmp_path_factory.mktemp("cache")
    code = f"from tests.capture.records.changes import main; main({str(folder)!r}, {{}})"
    in_new_process(code.format("2"), cache)
    return in_new_process(code.format("2, 3"), cache)


# One test for all programs, so that only one worker runs the processes.
def test_every_change_is_seen_and_an_unchanged_program_is_not_traced(second_process):
    def agrees(run):
        (dtype, actual), (wanted, expected) = run["actual"], run["expected"]
        tolerance = 5e-2 if "16" in wanted else 1e-4
        return dtype == wanted and actual == pytest.approx(expected, tolerance, tolerance)

    faults = []
    for name in PROGRAMS:
        same, changed = second_process[name]
        has_record = name in RECORDED and not IS_BEFORE_2_14
        found = {
            "has a wrong answer": not (agrees(same) and agrees(changed)),
            "did not run on XLA": not (same["xla_calls"] and changed["xla_calls"]),
            "changes nothing": same["expected"] == changed["expected"],
            "is traced though unchanged": has_record and same["traces"],
            "has a record": not has_record and not same["traces"],
        }
        faults += [f"{name}: {fault}" for fault, is_found in found.items() if is_found]
    assert not faults, "\n".join(faults)
