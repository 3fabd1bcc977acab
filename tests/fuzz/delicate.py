"""Steps that go wrong if a compiler merges two ops, or rounds a value for only one reader."""

from tests.fuzz.arithmetic import operand_for
from tests.fuzz.draft import require

LEAST = "torch.finfo(torch.float32).min"


def epsilon(draft):
    x = draft.pick(min_rank=0, exact=True)
    small = draft.one_of("1e-8", "1e-12", "1e-30")
    forms = (
        f"(1 - {x}.clamp(0, 1) + {small}).log()",
        f"({x}.clamp(min=1) - 1 + {small}).rsqrt()",
        f"({x} * 0) / ({x}.relu() + {small}) / ({x}.relu() + {small})",
    )
    draft.define(f"{draft.one_of(*forms)}.detach()", rounds=True, is_final=True)


def huge_constants(draft):
    x = draft.pick(min_rank=0)
    forms = (f"{x} * 1e-22 * 1e22 * 1e22 * 1e-22", f"{x} * 1e22 / 1e22 / 1e22 * 1e22")
    draft.define(draft.one_of(*forms), rounds=True)


def overflow(draft):
    x = draft.pick(exact=True)
    dim = draft.dim_of(x)
    forms = (
        f"({x}.abs().round() * 60).exp().log()",
        f"({x} * 1e10).softmax({dim})",
        f"({x}.clamp(-3, 3) * 1e30).std({dim}, correction=0) * 1e-30",
        f"({x} * 1e30 * 1e30) * ({x} > 0)",
    )
    draft.define(f"({draft.one_of(*forms)}).detach()", rounds=True, is_final=True)


def masked(draft):
    x = draft.pick()
    mask = operand_for(draft, x)
    require(draft.is_exact(mask))
    hidden = draft.one_of(f"{x} + ({mask} > 0) * {LEAST}", f"{x}.masked_fill({mask} > 0, {LEAST})")
    draft.define(f"(({hidden}) * 0.17).softmax({draft.dim_of(x)})", rounds=True, is_final=True)


def read_twice(draft):
    x = draft.pick()
    dim, y = draft.dim_of(x), f"({x} * 0.229)"
    forms = (f"{y} - {y}.amin({dim}, True) >= 0", f"({y} - {y}.amax({dim}, True)).amax({dim}) == 0")
    draft.define(draft.one_of(*forms))


DELICATE = (epsilon, huge_constants, overflow, masked, read_twice)
