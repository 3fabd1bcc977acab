"""Every elementwise op in op_db, at zeros, infinities, NaN and the limits of its dtype."""

from collections import defaultdict
from fnmatch import fnmatchcase

import pytest
import torch
from scipy import special
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from tests.conformance.samples import entries
from tests.helpers import compile_strict, on_xla

SIZES = [0.0, 1e-20, 1e-4, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 11.3, 30.0, 80.0, 1e4, 1e20]
FEW_SIZES = [0.0, 0.3, 1.0, 2.0, 7.5, 1e4]

# pattern -> the inputs that are left out, with the reason beside it.
LEFT_OUT = {
    # C leaves a conversion out of range undefined, and torch's answer depends on the processor.
    **dict.fromkeys(["byte", "char", "short", "int", "long"], lambda x: ~(x.abs() < 2**31)),
    # The terms cancel, or the phase is lost to rounding, in eager too.
    "polygamma.*": lambda x: x < 0,
    "special.airy_ai": lambda x: x < -100,
    "special.*_polynomial_*": lambda x, n: n > 100,
    # Outside the domain, where eager's 16-bit steps round onto a pole.
    "mvlgamma.*": lambda x: (x.abs() < 1e-3) & (x.dtype == torch.bfloat16),
    # Eager gives NaN for a limit of zero.
    "special.zeta": lambda s, q: s > 1e18,
    "ldexp": lambda x, n: (x == 0) & (n > 2**31) & (n.dtype == torch.int64),
}

# In float64 eager has only six digits of these, so SciPy is the reference where it is finite.
EXACT_REFERENCES = {
    "special.airy_ai": lambda x: special.airy(x)[0],
    "special.bessel_j0": special.j0,
    "special.bessel_j1": special.j1,
    "special.bessel_y1": special.y1,
}


def values(dtype, sizes):
    if dtype.is_floating_point:
        sizes = torch.tensor([*sizes, torch.inf], dtype=torch.float64)
        return torch.cat([sizes, -sizes, sizes.new_tensor([torch.nan])]).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, -1, 2, -3, 7, 64, 100, limits.max, limits.min + 1]).to(dtype)


def calls(infos, dtype, args):
    """What eager runs with one answer, and the rest by the reason for leaving them."""
    found, left_out = {}, defaultdict(list)
    for info in infos:
        divides = any(word in info.name for word in ("div", "mod", "remainder"))
        given = (args[0], args[-1] | 1) if divides and not dtype.is_floating_point else args
        try:
            kwargs = info.sample_kwargs("cpu", dtype, args[0])[0]
            state, expected = torch.get_rng_state(), info.op(*given, **kwargs)
        except (RuntimeError, TypeError, AssertionError):
            is_listed = dtype in info.supported_dtypes("cpu")
            left_out["refused" if is_listed else "other dtypes"].append(info.full_name)
            continue
        if torch.equal(state, torch.get_rng_state()) and info.name != "chalf":
            found[info.full_name] = (info.op, given, kwargs, expected)
        else:
            left_out["random or complex32"].append(info.full_name)
    return found, left_out


def mismatch(name, args, ours, expected):
    if not isinstance(expected, torch.Tensor):
        return next(filter(None, map(mismatch, [name] * 2, [args] * 2, ours, expected)), None)
    if name in EXACT_REFERENCES and expected.dtype == torch.float64:
        exact = torch.from_numpy(EXACT_REFERENCES[name](args[0].numpy()))
        expected = exact.where(exact.isfinite() & expected.isfinite(), expected)
    tolerance = {2: 2e-2, 4: 1e-4}.get(expected.real.element_size(), 1e-7)
    tolerance *= expected.is_floating_point() or expected.is_complex()
    close = torch.isclose(ours, expected, tolerance, tolerance / 10, equal_nan=True)
    for pattern, left_out in LEFT_OUT.items():
        if fnmatchcase(name, pattern):
            close |= left_out(*args)
    wrong = [t[~close][:6].tolist() for t in (*args, ours, expected)]
    return None if close.all() else f"{name}: inputs, ours, eager = {wrong}"


# Of the ops that op_db lists for a dtype, how many eager may refuse for these values.
MAX_REFUSED = 8
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("operands", [1, 2])
def test_elementwise_ops_at_extremes(operands, dtype, record_property):
    x = values(dtype, SIZES if operands == 1 else FEW_SIZES)
    args = (x,) if operands == 1 else tuple(torch.cartesian_prod(x, x).t().contiguous())
    kind = UnaryUfuncInfo if operands == 1 else BinaryUfuncInfo
    infos = [e.info for e in entries().values() if isinstance(e.info, kind)]
    found, left_out = calls(infos, dtype, args)
    record_property("left_out", dict(left_out))
    assert len(found) > 40 and len(left_out["random or complex32"]) <= 2, left_out
    assert len(left_out["refused"]) <= MAX_REFUSED, left_out["refused"]
    with on_xla():
        results = compile_strict(lambda: [op(*a, **k) for op, a, k, _ in found.values()])()
    pairs = zip(found.items(), results, strict=True)
    wrong = [mismatch(name, call[1], ours, call[3]) for (name, call), ours in pairs]
    assert not any(wrong), "\n".join(filter(None, wrong))
