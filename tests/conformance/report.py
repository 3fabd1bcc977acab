"""The figures of a run, and the documentation page made from them."""

from collections import defaultdict
from importlib.metadata import version

from tests.conformance.expected import TOLERANCES, failure_reason
from tests.conformance.plan import MODULE_SAMPLES, OP_CHECKS, OP_SAMPLES, is_module

_INTRODUCTION = """\
# Operators

<!-- Written by `python -m tests.conformance --docs`. Edit tests/conformance/report.py. -->

How much of PyTorch runs on XLA, measured with PyTorch's own test databases, `op_db` and
`module_db`, on torch {torch} and jax {jax} on a CPU. An op that cannot run on XLA runs in
PyTorch, and [differences.md](differences.md) lists where results differ from eager's.

## Results

{summary}

"On XLA" counts entries that match eager with `strict=True` and `fullgraph=True`. "Through fallback"
counts those of the rest that match with default options. "Stock fails too" counts those that
torch's own `aot_eager` backend also gets wrong or cannot run, and those with no sample that eager
runs on a CPU. The `gradient` and `noncontiguous` checks are in float32.

## Method

```bash
make conformance                                     # everything; resumes where it stopped
python -m tests.conformance 'linalg.*' --rerun all   # some entries, afresh
python -m tests.conformance --shard 2/4              # one shard
python -m tests.conformance --all-samples --seed 1   # every sample, with other values
```

- {sampling}
- Outputs, inputs after the call, and gradients are compared in shape, dtype and value. Where an
  output is a view of an input, a copy of it made by XLA is compared.
- The tolerance is the default of `torch.testing.assert_close`, or the wider one that the database
  gives the entry. A value outside it still passes if it is that close to eager's float64 result,
  allowing twice eager's own largest error. Every other widening is in the table below. Eager's
  16-bit `matrix_exp` gives NaN, so there the float64 result is the reference.
- {random} samples draw random numbers, and `empty` and its kin return uninitialised memory. For
  these, only shapes and dtypes are compared. Distributions have tests of their own.
- Where torch leaves a choice open, such as the order of ties or an eigenvector's sign, both results
  are put in one canonical form first.
- A failure that is not in `tests/conformance/expected.py` fails the run, and so does a listed one
  that passes.
"""


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _verdict(record):
    if record["status"] == "pass":
        return "xla"
    if record.get("fallback") == "pass" and record["status"] != "wrong":
        return "fallback"
    stock_fails = record["status"] == "no samples" or record.get("stock", "pass") != "pass"
    return "stock" if stock_fails else "failed"


def summary(records):
    groups = defaultdict(list)
    for record in records:
        groups[is_module(record["entry"]), OP_CHECKS.index(record["check"])].append(record)
    rows = []
    for (module, check), group in sorted(groups.items()):
        verdicts = list(map(_verdict, group))
        share = f"{verdicts.count('xla')} ({verdicts.count('xla') / len(group):.1%})"
        rest = [verdicts.count(verdict) for verdict in ("fallback", "stock", "failed")]
        samples = sum(record["samples"] for record in group)
        database = "module_db" if module else "op_db"
        rows.append([database, OP_CHECKS[check], len(group), share, *rest, samples])
    header = "Database,Check,Entries,On XLA,Through fallback,Stock fails too,Failed,Samples"
    return _table(header.split(","), rows)


def _sampling(records):
    if all(record["all_samples"] for record in records):
        return "Every sample of each entry is run."
    ops, modules = OP_SAMPLES, MODULE_SAMPLES
    return (
        "A seeded choice of each entry's samples is run, several to a graph. An operator gets up\n"
        f"  to {ops['float32']} in float32, {ops['gradient']} for gradients and {ops['int64']} in "
        f"each other check; a module gets {modules['float32']}, {modules['gradient']} and "
        f"{modules['float64']}."
    )


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _exceptions(by_entry):
    by_reason = defaultdict(list)
    for name, records in by_entry.items():
        checks = defaultdict(list)
        for record in records:
            if record["status"] != "pass":
                reason = failure_reason(name, record["check"]) or "Not explained."
                checks[reason].append(record["check"])
        for reason, failed in checks.items():
            some = f" ({', '.join(failed)})" if len(failed) < len(records) else ""
            by_reason[reason].append(f"`{name}`{some}")
    return _table(["Reason", "Entries"], [[why, ", ".join(n)] for why, n in by_reason.items()])


def page(records):
    by_entry = defaultdict(list)
    for record in sorted(records, key=lambda r: (r["entry"].lower(), OP_CHECKS.index(r["check"]))):
        by_entry[record["entry"]].append(record)
    families = defaultdict(list)
    for name, group in by_entry.items():
        if all(record["status"] == "pass" for record in group):
            family = "modules" if is_module(name) else name.split(".")[0]
            known = family in ("modules", "fft", "linalg", "masked", "nn", "signal", "special")
            families[family if known else "torch"].append(name.removeprefix("module:"))
    introduction = _INTRODUCTION.format(
        torch=version("torch"),
        jax=version("jax"),
        summary=summary(records),
        sampling=_sampling(records),
        random=sum(record["random"] for record in records),
    )
    widened = [[_names(names.split()), f"{t:g}", why] for (why, t), names in TOLERANCES.items()]
    supported = [[family, _names(names)] for family, names in sorted(families.items())]
    sections = {
        "Wider tolerances": _table(["Entries and checks", "Tolerance", "Reason"], widened),
        "Not wholly on XLA": _exceptions(by_entry),
        "On XLA in every check": _table(["Family", "Entries"], supported),
    }
    return introduction + "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())
