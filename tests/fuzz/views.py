"""Steps that look at a tensor's elements in another arrangement."""

from tests.fuzz.draft import require


def merge(draft):
    x = draft.pick(min_rank=2)
    dim = draft.random.randrange(x.rank - 1)
    sizes = [x.size(d) for d in range(x.rank)]
    sizes[dim : dim + 2] = [draft.one_of("-1", f"{sizes[dim]} * {sizes[dim + 1]}")]
    method = draft.one_of("reshape", "view")
    draft.define(draft.one_of(f"{x}.{method}({', '.join(sizes)})", f"{x}.flatten({dim})"))


def unmerge(draft):
    x = draft.pick()
    dim = draft.dim_of(x)
    factors = [str(n) for n in (2, 3, 4) if all(length % n == 0 for length in x.dims[dim])]
    factors += [
        other.size(d)
        for other in draft.values
        for d, lengths in enumerate(other.dims)
        if all(n > m > 1 and n % m == 0 for n, m in zip(x.dims[dim], lengths, strict=True))
    ]
    require(factors)
    factor = draft.one_of(*factors)
    sizes = draft.one_of(f"{factor}, -1", f"{x.size(dim)} // {factor}, {factor}")
    draft.define(f"{x}.unflatten({dim}, ({sizes}))")


def reshape_across(draft):
    """A reshape that is neither a merge nor a split."""
    x = draft.pick(min_rank=2)
    sizes = draft.random.sample([x.size(dim) for dim in range(x.rank)], x.rank)
    draft.define(f"{x}.reshape({', '.join(sizes)})")


def permute(draft):
    x = draft.pick(min_rank=2)
    copy = draft.one_of("", "", "", ".contiguous()", ".clone()")
    draft.define(f"{x}.permute({draft.random.sample(range(x.rank), x.rank)}){copy}")


def sliced(draft, x):
    dim = draft.random.randrange(x.rank)
    n = x.size(dim)
    fixed = ("1:", ":-1", "-2:", "1:-1", "::2", "1::2", ":2", "-3:-1")
    part = draft.one_of(*fixed, f"{n} // 2:", f":int({n} / 2)", f"{n} - 2:", f":({n} + 1) // 2")
    return f"{x}[{':, ' * dim}{part}]"


def slice_(draft):
    draft.define(sliced(draft, draft.pick()))


def select(draft):
    x = draft.pick()
    dim = draft.dim_of(x)
    index = draft.one_of(0, 1, -1, -2, f"{x.size(dim)} // 2", f"{x.size(dim)} - 1")
    draft.define(f"{x}.select({dim}, {index})")


def unsqueeze(draft):
    x = draft.pick(min_rank=0)
    draft.define(f"{x}.unsqueeze({draft.random.randint(0, x.rank)})")


def expand(draft):
    x, other = draft.pick(min_rank=0), draft.pick()
    dim, sizes = draft.random.randint(0, x.rank), ["-1"] * x.rank
    sizes.insert(dim, draft.one_of("2", "3", other.size(draft.dim_of(other))))
    draft.define(f"{x}.unsqueeze({dim}).expand({', '.join(sizes)})")


def split(draft):
    x = draft.pick()
    dim = draft.dim_of(x)
    parts = draft.one_of(f"chunk(2, {dim})", f"split([2, {x.size(dim)} - 2], {dim})")
    draft.define(f"{x}.{parts}[{draft.one_of(0, 1)}]")


def diagonal(draft):
    x = draft.pick(min_rank=2)
    first, second = draft.random.sample(range(x.rank), 2)
    draft.define(f"{x}.diagonal({draft.one_of(0, 0, 1, -1)}, {first}, {second})")


VIEWS = (
    merge,
    unmerge,
    reshape_across,
    permute,
    slice_,
    select,
    unsqueeze,
    expand,
    split,
    diagonal,
)
