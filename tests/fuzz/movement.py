"""Steps that move elements: indexing, rearranging, and writes in place."""

from tests.fuzz.arithmetic import operand_for
from tests.fuzz.views import sliced


def _index_length(draft, x):
    return draft.one_of(draft.fixed(draft.one_of(1, 3, 6)), draft.one_of(*draft.dims_to_reuse(x)))


def _indices(draft, x, dim):
    """A new input of indices along `dim`, and the shape of what it selects."""
    dims = x.dims
    dims[dim] = _index_length(draft, x)
    return draft.new_input([dims[dim]], below=x.dims[dim]), dims


def _full_indices(draft, x, dim):
    dims = x.dims
    dims[dim] = _index_length(draft, x)
    return draft.new_input(dims, below=x.dims[dim])


def _mask(draft, x):
    return f"{draft.new_input([draft.fixed(1) if draft.chance(0.3) else d for d in x.dims])} > 0"


def index(draft):
    x = draft.pick()
    dim = draft.random.randrange(x.rank)
    (at, _), before = _indices(draft, x, dim), ":, " * dim
    forms = [f"{x}[{before}{at}]", f"{x}[{before}-1 - {at}]", f"{x}.index_select({dim}, {at})"]
    if dim < x.rank - 1:
        forms.append(f"{x}[{before}{at}, ..., {at} % {x.size(-1)}]")
    draft.define(draft.one_of(*forms))


def gather(draft):
    x = draft.pick()
    dim = draft.dim_of(x)
    draft.define(f"{x}.gather({dim}, {_full_indices(draft, x, dim)})")


def _functional_or_in_place(draft, x, method, arguments, rounds):
    if draft.chance(0.6):
        draft.define(f"{x}.{method}({arguments})", rounds)
    else:
        draft.write(x, f"{x}.{method}_({arguments})", rounds)


def index_put(draft):
    x = draft.pick()
    at, dims = _indices(draft, x, 0)
    # Which of several writes to one element wins is open, so these add.
    arguments = f"({at},), {draft.new_input(dims)}, accumulate=True"
    _functional_or_in_place(draft, x, "index_put", arguments, rounds=True)


def scatter_add(draft):
    x = draft.pick()
    dim = draft.dim_of(x)
    at = _full_indices(draft, x, dim)
    arguments = f"{dim}, {at}, {draft.new_input(at.dims)}"
    _functional_or_in_place(draft, x, "scatter_add", arguments, rounds=True)


def masked_fill(draft):
    x = draft.pick()
    _functional_or_in_place(draft, x, "masked_fill", f"{_mask(draft, x)}, -1.5", rounds=False)


def cat(draft):
    x = draft.pick()
    dims, dim = x.dims, draft.dim_of(x)
    dims[dim] = _index_length(draft, x)
    parts = [x, draft.new_input(dims) if draft.chance(0.7) else x, *draft.one_of([], [], [x])]
    draft.random.shuffle(parts)
    draft.define(f"torch.cat([{', '.join(map(str, parts))}], {dim})")


def flip(draft):
    x = draft.pick()
    draft.define(f"{x}.flip({draft.random.sample(range(x.rank), min(x.rank, draft.one_of(1, 2)))})")


def roll(draft):
    x = draft.pick()
    dim = draft.dim_of(x)
    draft.define(f"{x}.roll({draft.one_of(1, -1, 3, f'{x.size(dim)} // 2')}, {dim})")


def pad(draft):
    x = draft.pick()
    widths = [draft.one_of(0, 1, 1, 2) for _ in range(2 * min(x.rank, draft.one_of(1, 2)))]
    how = draft.one_of("value=0.0", "value=0.5", 'mode="reflect"', 'mode="replicate"')
    draft.define(f"torch.nn.functional.pad({x}, {widths}, {how})")


def sort(draft):
    x = draft.pick(exact=True)
    arguments = f"dim={draft.dim_of(x)}, descending={draft.chance(0.5)}, stable=True"
    draft.define(f"{x}.sort({arguments}).{draft.one_of('values', 'values', 'indices')}")


def topk(draft):
    x = draft.pick(exact=True)
    dim = draft.dim_of(x)
    # Which of several equal elements is chosen is open, so which gets the gradient is too.
    has_ties = any(t.detach().unique().numel() < t.numel() for t in x.tensors)
    source = f"{x}.detach()" if has_ties else x
    k = draft.one_of(1, 2, f"{x.size(dim)} // 2")
    draft.define(f"{source}.topk({k}, {dim}, largest={draft.chance(0.5)}).values")


def update(draft):
    x = draft.pick()
    target = draft.one_of(x, sliced(draft, x), sliced(draft, x))
    change = draft.one_of("mul_(2)", "add_(1)", "neg_()", "zero_()", f"add_({x.size(0)})")
    draft.write(x, f"{target}.{change}", rounds=change.startswith("add"))


def write_from(draft):
    x = draft.pick()
    source = operand_for(draft, x)
    # Eager leaves the result undefined where the source overlaps the target.
    copy = ".clone()" if source.memory == x.memory else ""
    method = draft.one_of("copy_", "add_", "mul_")
    draft.write(x, f"{x}.{method}({source}{copy})", rounds=method != "copy_")


def assign(draft):
    x = draft.pick()
    dim = draft.random.randrange(x.rank)
    before = ":, " * dim
    form = draft.one_of("index", "mask", "shift", "end")
    if form == "index":
        draft.write(x, f"{x}[{before}{_indices(draft, x, dim)[0]}] = 0.25")
    elif form == "mask":
        draft.write(x, f"{x}[{draft.new_input(x.dims)} > 0] = 0.75")
    elif form == "shift":
        draft.write(x, f"{x}[{before}1:] = {x}[{before}:-1].clone()")
    else:
        draft.write(x, f"{x}[{before}-1] = {x}[{before}0].clone()")


INDEXING = (index, gather, index_put, scatter_add, masked_fill)
REARRANGING = (cat, flip, roll, pad, sort, topk)
WRITES = (update, write_from, assign)
