"""mode="max-autotune": times other forms of a CPU program on the call's own inputs."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from torch2xla._compat import _torch
from torch2xla.compiler.executable import YNN_FUSIONS, Executable, Job
from torch2xla.errors import CompileError, summary
from torch2xla.graph.ops import op_name
from torch2xla.graph.spec import spec_of, tensor_specs

log = logging.getLogger(__name__)

# How one form differs from the default: fields of the Target, and XLA's options.
Form = dict[str, Any]
Program = Callable[[Sequence[Tensor]], list[Tensor]]
AsProgram = Callable[[Executable], Program]

ROUNDS = 5
TURN_SECONDS = 0.03
# A smaller gain is likely noise.
MIN_GAIN = 0.03
_FLOAT32_TOLERANCE = 1e-3


def in_form(job: Job, form: Form) -> Job:
    flags = {name: value for name, value in form.items() if name.startswith("xla_")}
    fields = {name: value for name, value in form.items() if name not in flags}
    options = replace(job.options, xla_options={**flags, **job.options.xla_options})
    return replace(job, target=replace(job.target, **fields), options=options)


def candidates(graph: fx.Graph, job: Job) -> Iterator[Form]:
    """Each changes one thing that this graph has. None turns on a fusion that has been wrong."""
    calls = [(op_name(n.target), n) for n in graph.nodes if n.op == "call_function"]
    products = [node for name, node in calls if "mm" in name.split(".")[-2] or "attention" in name]
    operands = tensor_specs([spec_of(x) for node in products for x in node.all_input_nodes])
    dtypes, target = {spec.dtype for spec in operands}, job.target
    has_convolutions = any("convolution" in name for name, _ in calls)
    has_integers = any(getattr(spec_of(n), "dtype", None) == torch.int8 for n in graph.nodes)
    if target.kernels:
        yield {"kernels": None}
    applies = {
        "turns_products": bool(products),
        "folds_rows": bool(products) and (torch.float16 in dtypes or has_integers),
    }
    yield from ({name: not getattr(target, name)} for name, does in applies.items() if does)
    if (products or has_convolutions) and YNN_FUSIONS not in job.options.xla_options:
        yield {YNN_FUSIONS: ""}


def quickest(
    changes: Iterator[Form], make: Callable[[Form], Program], tensors: Sequence[Tensor], writes: int
) -> Form:
    """Takes each change in turn, and keeps it if it gives the same results in less time."""

    def trial(program: Program) -> tuple[float, list[Tensor]]:
        state = [torch.empty_like(x).copy_(x) for x in tensors[:writes]]
        with torch.random.fork_rng(devices=[]):
            start = time.perf_counter()
            results = program([*state, *tensors[writes:]])
            return time.perf_counter() - start, [*state, *results]

    best: Form = {}
    with _torch.neutral_dispatch():
        leader = make(best)
        expected = trial(leader)[1]
        for change in changes:
            try:
                rival = make({**best, **change})
            except CompileError as error:
                log.info("%s does not compile: %s", change, summary(error))
                continue
            if not _agree(trial(rival)[1], expected):
                log.info("%s gives other results", change)
                continue
            ratio = statistics.median(
                _turn(trial, rival) / _turn(trial, leader) for _ in range(ROUNDS)
            )
            log.info("%s takes %.2f of the time", change, ratio)
            if ratio < 1 - MIN_GAIN:
                best, leader = {**best, **change}, rival
    return best


def _turn(trial: Callable[[Program], tuple[float, Any]], program: Program) -> float:
    end = time.perf_counter() + TURN_SECONDS
    seconds = [trial(program)[0]]
    while time.perf_counter() < end:
        seconds.append(trial(program)[0])
    return statistics.median(seconds)


def _agree(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """To a share of each result's size. One that is all rounding noise borrows a typical size."""
    sizes = [_size(x) for x in expected]
    typical = statistics.median_low([size for size in sizes if size] or [0])
    narrowest = max(
        (torch.finfo(x.dtype).eps for x in expected if x.is_floating_point()), default=0
    )
    share = max(_FLOAT32_TOLERANCE, 4 * narrowest)

    def agrees(a: Tensor, b: Tensor, size: float) -> bool:
        if not (b.is_floating_point() or b.is_complex()):
            return torch.equal(a, b)
        return torch.equal(a.isfinite(), b.isfinite()) and _size(a - b) <= share * max(
            size, typical
        )

    return all(map(agrees, actual, expected, sizes))


def _size(x: Tensor) -> float:
    """The root mean square of its finite floats."""
    if not x.numel() or not (x.is_floating_point() or x.is_complex()):
        return 0
    return float(x.abs().nan_to_num(0, 0, 0).norm(dtype=torch.float64)) / x.numel() ** 0.5
