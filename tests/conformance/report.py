"""The documentation page made from a run."""

from collections import defaultdict
from importlib.metadata import version

from tests.conformance.allowances import TOLERANCES
from tests.conformance.plan import MODULE_SAMPLES, OP_CHECKS, OP_SAMPLES, SYMBOLIC, is_module
from tests.conformance.results import excuse
from tests.conformance.summary import entries_by_sharing, summary, table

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
torch's own `aot_eager` backend also gets wrong or cannot run. "Nothing to run" counts those with no
sample that eager runs on a CPU or, in a symbolic check, none that it accepts at a second size.
Checks that are not named after a dtype are in float32.

## Method

```bash
make conformance                                     # everything; resumes where it stopped
python -m tests.conformance 'linalg.*' --rerun all   # some entries, afresh
python -m tests.conformance --shard 2/4              # one shard
python -m tests.conformance --all-samples --seed 1   # every sample, with other values
```

- {sampling}
- A symbolic check shortens or lengthens by one every dimension of some length in a sample, within
  one bucket, or a single dimension if eager refuses that. It marks those dimensions dynamic, and
  one compiled function runs at both sizes, with NaN and bad indices in its padding. The sizes share
  a program if the second compiles nothing. "Retraced" counts entries whose guards make torch trace
  the second size anew.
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
  that passes. A symbolic check is excused if it is listed at fixed sizes, or if `aot_eager` fails
  it in the same way.
- A stored result counts only for the source, and the versions of torch and JAX, that produced it.
"""


def _sampling(records):
    if all(record["all_samples"] for record in records):
        return "Every sample of each entry is run."
    ops, modules = OP_SAMPLES, MODULE_SAMPLES
    return (
        "A seeded choice of each entry's samples is run, several to a graph. An operator gets up\n"
        f"  to {ops['float32']} in float32, {ops['gradient']} for gradients and {ops['int64']} in "
        f"each other check; a module gets {modules['float32']}, {modules['gradient']} and "
        f"{modules['float64']}.\n  The symbolic checks get {ops['symbolic']} forward and "
        f"{ops['symbolic_gradient']} for gradients."
    )


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _exceptions(by_entry):
    by_reason = defaultdict(list)
    for name, records in by_entry.items():
        checks = defaultdict(list)
        for record in records:
            if record["status"] != "pass":
                reason = excuse(record) or "Not explained."
                checks[reason].append(record["check"])
        for reason, failed in checks.items():
            some = f" ({', '.join(failed)})" if len(failed) < len(records) else ""
            by_reason[reason].append(f"`{name}`{some}")
    return table(["Reason", "Entries"], [[why, ", ".join(n)] for why, n in by_reason.items()])


def _not_shared(records):
    rows = []
    for check in SYMBOLIC:
        entries = entries_by_sharing(r for r in records if r["check"] == check)
        rows.append([check, "An op has no padding rule.", _names(entries["compiled"])])
        rows.append([check, "torch traces the second size anew.", _names(entries["retraced"])])
    return table(["Check", "Reason", "Entries"], [row for row in rows if row[-1]])


def page(records, plan):
    by_entry = defaultdict(list)
    for record in sorted(records, key=lambda r: (r["entry"].lower(), OP_CHECKS.index(r["check"]))):
        by_entry[record["entry"]].append(record)
    families = defaultdict(list)
    for name, group in by_entry.items():
        if all(record["status"] in ("pass", "no second size") for record in group):
            family = "modules" if is_module(name) else name.split(".")[0]
            known = family in ("modules", "fft", "linalg", "masked", "nn", "signal", "special")
            families[family if known else "torch"].append(name.removeprefix("module:"))
    introduction = _INTRODUCTION.format(
        torch=version("torch"),
        jax=version("jax"),
        summary=summary(records, plan),
        sampling=_sampling(records),
        random=sum(record["random"] for record in records),
    )
    widened = [[_names(names.split()), f"{t:g}", why] for (why, t), names in TOLERANCES.items()]
    supported = [[family, _names(names)] for family, names in sorted(families.items())]
    sections = {
        "Wider tolerances": table(["Entries and checks", "Tolerance", "Reason"], widened),
        "Not wholly on XLA": _exceptions(by_entry),
        "One program for each size": _not_shared(records),
        "On XLA in every check": table(["Family", "Entries"], supported),
    }
    return introduction + "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())
