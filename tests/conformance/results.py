"""What a record means for the run: a pass, an excused failure or a problem."""

from tests.conformance.expected import failure_reason
from tests.conformance.plan import SYMBOLIC, fixed_form

NO_SECOND_SIZE = "Eager accepts none of its samples at a second size."
TORCH_FAILS_TOO = "With symbolic sizes, `aot_eager` fails too."


def excuse(record):
    """The accepted reason why this check does not pass on XLA alone, or None."""
    name, check = record["entry"], record["check"]
    if record["status"] == "no second size":
        return NO_SECOND_SIZE
    if listed := failure_reason(name, check) or failure_reason(name, fixed_form(check)):
        return listed
    # An error under aot_eager is no excuse for a wrong answer here.
    if check in SYMBOLIC and record.get("stock") == record["status"]:
        return TORCH_FAILS_TOO
    return None


def problem(record):
    """Why this record fails the run, or None."""
    if record["status"] == "pass":
        listed = failure_reason(record["entry"], record["check"])
        # A symbolic check takes fewer samples, and may miss those for which an entry is listed.
        stale = listed and record["check"] not in SYMBOLIC
        return "passes, but is listed as a failure" if stale else None
    if record["status"] == "crash":
        return "crashed or hung"
    # The table cannot excuse a fault that stock AOTAutograd does not share.
    if record.get("fallback", "pass") != "pass" and record["stock"] == "pass":
        return f"{record['fallback']} with default options: {record['fallback_detail']}"
    return None if excuse(record) else f"{record['status']}: {record['detail']}"
