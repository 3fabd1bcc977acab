"""The converter table against the installed torch."""

import operator

import pytest
import torch

from torch2xla.compiler.passes.decompositions import find_decomposition
from torch2xla.converters import TABLE

newest_torch = pytest.mark.skipif(torch.__version__ < "2.14", reason="older torch lacks some ops")

ONLY_IN_OLDER_TORCH = ["aten.cholesky.default"]
NEVER_LOWERED = {
    # Their size or value depends on data.
    "aten.nonzero.default",
    "aten._local_scalar_dense.default",
    # Specialisation turns these into numbers.
    "aten.sym_is_contiguous.default",
    "aten.sym_numel.default",
    "aten.sym_size.int",
    "aten.sym_storage_offset.default",
    "aten.sym_stride.int",
}


def resolve(name):
    try:
        return operator.attrgetter(name)(torch.ops)
    except AttributeError:
        return None


@newest_torch
def test_every_registered_name_is_an_op():
    names = [name for name in TABLE.builtin if name.startswith(("aten.", "prims."))]
    assert len(names) > 600
    assert [name for name in names if resolve(name) is None] in ([], ONLY_IN_OLDER_TORCH)


def test_every_core_op_is_covered():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")]
    ops = [resolve((n if "." in n else f"{n}.default").replace("::", ".")) for n in names]
    assert None not in ops
    core = [op for op in ops if torch.Tag.core in op.tags]
    assert len(core) > 180
    # Functionalisation replaces the ones that write to an argument.
    needed = [op for op in core if str(op) not in NEVER_LOWERED and not op._schema.is_mutable]
    assert [op for op in needed if not TABLE.find(op) and not find_decomposition(op)] == []
