"""Compiles a program, and compares each call with eager's."""

import warnings
from dataclasses import dataclass
from functools import cache, partial

import torch

import torch2xla
from tests.fuzz.observe import observe
from tests.fuzz.program import make_arguments
from tests.fuzz.rounding import exact_values_and_slack
from torch2xla.backend import xla_jax

STRICT = {"backend": xla_jax, "options": {"strict": True, "cache_dir": False}}
# A second derivative may run in PyTorch, which `strict` forbids.
DEFAULT = {"backend": xla_jax, "options": {"cache_dir": False}}
STOCK = {"backend": "aot_eager"}
# torch.testing's defaults for float32.
close = partial(torch.isclose, rtol=1.3e-6, atol=1e-5, equal_nan=True)


@dataclass
class Verdict:
    # "pass", "wrong", "error", or, where aot_eager fails too, "stock wrong" or "stock error".
    status: str
    detail: str = ""
    # Whether one XLA program served every size. None for a program of one size.
    shared: bool | None = None


def _differences(actual, eager, exact_and_slack):
    """{what differs: how}."""
    found = {
        name: f"{actual.facts.get(name)}, not {eager.facts.get(name)}"
        for name in eager.facts | actual.facts
        if actual.facts.get(name) != eager.facts.get(name)
    }
    for name, wanted in eager.values.items():
        if f"type of {name}" in found:
            continue
        ours = actual.values[name]
        wrong = ~close(ours, wanted) if wanted.is_floating_point() else ours != wanted
        if wrong.any() and wanted.is_floating_point():
            exact, slack = exact_and_slack()[name]
            wrong &= ~((ours - exact).abs() <= slack) | (ours.isfinite() != wanted.isfinite())
        if wrong.any():
            largest = (ours - wanted)[wrong].abs().max().item()
            found[name] = f"{wrong.sum()} of {wrong.numel()} values differ, by up to {largest:.3g}"
    return found


def _marked_arguments(inputs, call):
    arguments = make_arguments(inputs, call)
    for given, t in zip(inputs, arguments, strict=True):
        for dim in given.dynamic_dims():
            torch._dynamo.maybe_mark_dynamic(t, dim)
    return arguments


def _faults(function, inputs, how, order=1):
    """({what: how it differs from eager}, the XLA compiles of each call)."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=False, **how)
    faults, compiles = {}, []
    for call in range(len(inputs[0].shapes)):
        eager = observe(function, make_arguments(inputs, call), order)
        before = torch2xla.stats()
        try:
            actual = observe(compiled, _marked_arguments(inputs, call), order)
        except Exception as error:
            message = " ".join(str(error).split())[:400]
            return faults | {"error": f"call {call}: {type(error).__name__}: {message}"}, compiles
        after = torch2xla.stats()
        compiles.append(after.xla_compiles - before.xla_compiles)
        on_xla = after.xla_calls > before.xla_calls and after.torch_calls == before.torch_calls
        if how is STRICT and not on_xla:
            faults[f"call {call}"] = "it did not run on XLA"
        in_double = partial(make_arguments, inputs, call, torch.float64)
        exact_and_slack = cache(partial(exact_values_and_slack, function, in_double, eager, order))
        for name, detail in _differences(actual, eager, exact_and_slack).items():
            faults[f"call {call}, {name}"] = detail
    return faults, compiles


def _with_recorded_strides(module, examples):
    """Eager's values, laid out as torch's tracing says that they are. It errs for a few ops."""
    results = [node.meta["example_value"] for node in module.graph.output_node().args[0]]
    strides = [
        [s if isinstance(s, int) else s.node.hint for s in getattr(x, "stride", tuple)()]
        for x in results
    ]

    def laid_out(x, steps):
        if not steps:
            return x
        order = sorted(range(x.ndim), key=steps.__getitem__, reverse=True)
        return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)

    return lambda *args: list(map(laid_out, module(*args), strides))


def _described(faults):
    return "; ".join(f"{name}: {detail}" for name, detail in faults.items())


def check(function, inputs, order=1):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        faults, compiles = _faults(function, inputs, STRICT)
        # No stock backend has second derivatives, so none can excuse a fault in them.
        if not faults and order > 1 and (ours := _faults(function, inputs, DEFAULT, order)[0]):
            return Verdict("error" if "error" in ours else "wrong", _described(ours))
        if not faults:
            return Verdict("pass", shared=not any(compiles[1:]) if compiles[1:] else None)
        stock, _ = _faults(function, inputs, STOCK)
        if any("strides" in name for name in faults):
            recorded, _ = _faults(function, inputs, {"backend": _with_recorded_strides})
            stock |= {k: v for k, v in recorded.items() if "strides" in k and faults.get(k) == v}
    if "error" in stock:
        return Verdict("stock error", _described(faults))
    # A fault of torch's in one result does not excuse a fault in another.
    if ours := {name: detail for name, detail in faults.items() if name not in stock}:
        return Verdict("error" if "error" in ours else "wrong", _described(ours))
    return Verdict("stock wrong", _described(faults))
