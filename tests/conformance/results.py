"""The log of a run: one line of JSON for each check, of which the latest counts."""

import json

from tests.conformance.expected import failure_reason


def append(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as log:
        log.writelines(json.dumps(record) + "\n" for record in records)


def load(folder):
    """The latest record for each (entry, check), from all shards."""
    lines = (line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines())
    records = sorted(map(json.loads, lines), key=lambda record: record["time"])
    return {(record["entry"], record["check"]): record for record in records}


def problem(record):
    """Why this record fails the run, or None."""
    expected = failure_reason(record["entry"], record["check"])
    if record["status"] == "pass":
        return "passes, but is listed as a failure" if expected else None
    if record["status"] == "crash":
        return "crashed or hung"
    # The table cannot excuse a fault that stock AOTAutograd does not share.
    if record.get("fallback", "pass") != "pass" and record["stock"] == "pass":
        return f"{record['fallback']} with default options: {record['fallback_detail']}"
    return None if expected else f"{record['status']}: {record['detail']}"
