"""The figures of a run. Every planned check is in exactly one of their columns."""

from collections import Counter, defaultdict

from tests.conformance.plan import OP_CHECKS, SYMBOLIC, is_module

_VERDICTS = ("Through fallback", "Stock fails too", "Nothing to run", "Failed", "Pending")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _verdict(record):
    if record is None:
        return "Pending"
    if record["status"] == "pass":
        return "On XLA"
    if record["status"] in ("no samples", "no second size"):
        return "Nothing to run"
    if record.get("fallback") == "pass":
        return "Through fallback"
    return "Stock fails too" if record.get("stock", "pass") != "pass" else "Failed"


def _share(count, total):
    return f"{count} ({count / total:.1%})" if total else "0"


def entries_by_sharing(records):
    names = defaultdict(list)
    for record in sorted(records, key=lambda record: record["entry"].lower()):
        if "sharing" in record:
            names[record["sharing"]].append(record["entry"])
    return names


def summary(records, plan):
    """`plan` maps each entry to the checks that it should have records of."""
    found = {(record["entry"], record["check"]): record for record in records}
    groups = defaultdict(list)
    for name, checks in plan.items():
        for check in checks:
            groups[is_module(name), OP_CHECKS.index(check)].append(found.get((name, check)))
    results, sharing = [], []
    for (module, position), group in sorted(groups.items()):
        label = ["module_db" if module else "op_db", OP_CHECKS[position]]
        verdicts, done = Counter(map(_verdict, group)), list(filter(None, group))
        on_xla, samples = verdicts["On XLA"], sum(record["samples"] for record in done)
        rest = [verdicts[verdict] for verdict in _VERDICTS]
        results.append([*label, len(group), _share(on_xla, len(group)), *rest, samples])
        if OP_CHECKS[position] in SYMBOLIC:
            names = entries_by_sharing(done)
            shared = _share(len(names["shared"]), on_xla)
            sharing.append([*label, on_xla, shared, len(names["compiled"]), len(names["retraced"])])
    parts = [table(["Database", "Check", "Entries", "On XLA", *_VERDICTS, "Samples"], results)]
    if sharing:
        header = ["On XLA", "Share one program between two sizes", "No padding rule", "Retraced"]
        parts.append(table(["Database", "Check", *header], sharing))
    if unchecked := [f"`{name}`" for name, checks in plan.items() if not checks]:
        parts.append(
            f"Entries with no checks, since the CPU has them in none of these dtypes: "
            f"{len(unchecked)} ({', '.join(unchecked)})."
        )
    return "\n\n".join(parts)
