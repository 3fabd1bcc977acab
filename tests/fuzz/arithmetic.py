"""Steps that compute: broadcasts, sizes used as numbers, reductions and products."""

import string

from tests.fuzz.draft import MAX_RANK, require


def operand_for(draft, x):
    """An earlier value or a new input that broadcasts to `x`."""
    earlier = [v for v in draft.values if v is not x and v.dims == x.dims[x.rank - v.rank :]]
    if earlier and draft.chance(0.5):
        return draft.one_of(*earlier)
    dims = [draft.fixed(1) if draft.chance(0.3) else dim for dim in x.dims]
    return draft.new_input(dims[draft.one_of(0, 0, 1) :])


def unary(draft):
    x = draft.pick(min_rank=0)
    # Bounded or slow to grow, so that chains stay finite. Most do not keep zero at zero.
    forms = ("{0}.cos()", "{0}.sigmoid()", "{0}.tanh()", "{0} * 0.5 + 1", "({0} * {0} + 1).log()")
    draft.define(draft.one_of(*forms).format(x), rounds=True)


def broadcast(draft):
    x = draft.pick(min_rank=0)
    forms = ("{0} + {1}", "{1} - {0}", "{0} * {1}", "{0} / ({1} * {1} + 1)")
    draft.define(draft.one_of(*forms).format(x, operand_for(draft, x)), rounds=True)


def broadcast_both(draft):
    x = draft.pick()
    dims = [draft.fixed(1) if draft.chance(0.4) else dim for dim in x.dims]
    added = draft.random.randint(0, x.rank)
    dims.insert(
        added, draft.one_of(draft.fixed(draft.one_of(2, 3, 17, 64)), *draft.dims_to_reuse(x))
    )
    result = f"{x}.unsqueeze({added}) {draft.one_of('*', '*', '+')} {draft.new_input(dims)}"
    # XLA fuses the sum with the broadcast only if nothing else reads what lies between.
    if draft.chance(0.6):
        result = f"({result}).sum({draft.random.randint(0, x.rank)})"
    draft.define(result, rounds=True)


def size_as_number(draft):
    x, other = draft.pick(), draft.pick()
    n, m = x.size(draft.dim_of(x)), other.size(draft.dim_of(other))
    forms = (
        f"{x} / {n}",
        f"{x} * (1 / {n})",
        f"{x} * ({n} / {m})",
        f"{x} + {n} // 2",
        f"{x} - int({n} / 2)",
        f"{x} * {n} ** -0.5",
        f"{x} + ({n} + {m}) % 3",
        f"{x} / {other}.numel()",
        f"{x} + torch.arange({x.size(-1)}, dtype={x}.dtype) / {m}",
    )
    draft.define(draft.one_of(*forms), rounds=True)


def _reduced(draft, x):
    dims = sorted(draft.random.sample(range(x.rank), draft.one_of(1, 1, min(2, x.rank), x.rank)))
    return dims, f"{dims}, keepdim={draft.chance(0.3)}"


def reduce(draft):
    x = draft.pick()
    dims, arguments = _reduced(draft, x)
    name = draft.one_of("sum", "sum", "mean", "var")
    require(name != "var" or any(min(x.dims[dim]) > 1 for dim in dims))
    draft.define(f"{x}.{name}({arguments})", rounds=True)


def weighted_sum(draft):
    """XLA has kernels of its own for a large product that is only summed."""
    x = draft.pick()
    dims, added = (
        x.dims,
        [draft.fixed(draft.one_of(2, 3, 8, 17)) for _ in range(draft.one_of(0, 1, 2))],
    )
    if x.tensors[0].numel() < 4096 and added:
        added[-1] = draft.fixed(draft.random.randint(4096, 12_000) // x.tensors[0].numel() + 1)
    dims = [draft.fixed(1) if draft.chance(0.25) else dim for dim in dims] + added
    require(len(dims) <= MAX_RANK)
    product = f"{x}[...{', None' * len(added)}] * {draft.new_input(dims)}"
    draft.define(f"({product}).sum({draft.random.randrange(len(dims))})", rounds=True)


def maximum(draft):
    # A near tie hardly changes the value, but it moves the gradient.
    x = draft.pick(exact=draft.backward)
    draft.define(f"{x}.{draft.one_of('amax', 'amin')}({_reduced(draft, x)[1]})")


def argmax(draft):
    x = draft.pick(exact=True)
    draft.define(f"{x}.argmax({draft.one_of('', draft.dim_of(x), draft.dim_of(x))})")


def along(draft):
    x = draft.pick()
    name = draft.one_of("softmax", "log_softmax", "cumsum")
    draft.define(f"{x}.{name}({draft.dim_of(x)})", rounds=True)


def _columns(draft, x):
    return draft.one_of(
        draft.fixed(draft.one_of(1, 2, 3, 5, 32)), draft.one_of(*draft.dims_to_reuse(x))
    )


def matmul(draft):
    x = draft.pick()
    if x.rank > 1 and draft.chance(0.3):
        require(max(x.dims[-2] + x.dims[-1]) < 200)
        return draft.define(draft.one_of(f"{x} @ {x}.mT", f"{x}.mT @ {x}"), rounds=True)
    batch = [draft.fixed(1) if draft.chance(0.3) else dim for dim in x.dims[:-2]]
    matrix = [x.dims[-1], _columns(draft, x)]
    y = draft.new_input(draft.one_of(matrix, matrix[:1], batch + matrix))
    draft.define(f"{x} @ {y}", rounds=True)


def bmm(draft):
    x = draft.pick(min_rank=3)
    require(x.rank == 3)
    y = draft.new_input([x.dims[0], x.dims[2], _columns(draft, x)])
    draft.define(f"torch.bmm({x}, {y})", rounds=True)


def einsum(draft):
    x = draft.pick()
    left = string.ascii_lowercase[: x.rank]
    dims = dict(zip(left, x.dims, strict=True)) | {"z": _columns(draft, x)}
    right = draft.random.sample(list(dims), draft.random.randint(1, min(4, len(dims))))
    kept = [letter for letter in dict.fromkeys([*left, *right]) if draft.chance(0.65)]
    draft.random.shuffle(kept)
    y = draft.new_input([dims[letter] for letter in right])
    equation = f"{left},{''.join(right)}->{''.join(kept)}"
    draft.define(f'torch.einsum("{equation}", {x}, {y})', rounds=True)


POINTWISE = (unary, broadcast, broadcast_both, size_as_number)
REDUCTIONS = (reduce, reduce, weighted_sum, weighted_sum, maximum, argmax, along)
PRODUCTS = (matmul, bmm, einsum)
