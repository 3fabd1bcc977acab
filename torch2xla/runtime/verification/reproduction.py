"""Writes a script, and the tensors that it loads, to show a difference in a fresh process."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from torch2xla._compat import _torch
from torch2xla.converters import TABLE
from torch2xla.graph import serialize
from torch2xla.graph.ops import op_name
from torch2xla.runtime.verification.comparison import tolerance
from torch2xla.runtime.verification.sources import Sources

log = logging.getLogger(__name__)

_BUILT_IN = ("aten.", "prims.")

_HEAD = '''\
"""Shows a result that differs between PyTorch and XLA, and fails for as long as it does."""

from pathlib import Path

import torch

import torch2xla

saved = torch.load(Path(__file__).with_name("inputs.pt"), weights_only=False)
'''

_STAND_IN = """
# A stand-in for the op, which gives what the real one gave.
torch.library.define({name!r}, {signature!r})
torch.library.impl({name!r}, "default", lambda *_, **__: saved["result"])
torch.library.register_fake({name!r}, lambda *_, **__: {fake})
"""

_OP = """

def run(args, kwargs):
    return torch.ops.{op}(*args, **kwargs){pick}


options = {{"strict": True, "cache_dir": False}}
expected = run(*saved["call"])
actual = torch.compile(run, backend="xla_jax", options=options)(*saved["call"])
torch.testing.assert_close(actual, expected, rtol={share}, atol=0, equal_nan=True)
"""

_GRAPH = """
import copy

from torch2xla.graph import serialize
from torch2xla.options import Options
from torch2xla.runtime.compiled_graph import CompiledGraph

graph = CompiledGraph(serialize.loads(saved["graph"]), Options(cache_dir=False))
in_torch, on_xla = saved["inputs"], copy.deepcopy(saved["inputs"])
expected, actual = graph.in_torch(*in_torch), graph(list(on_xla))
torch.testing.assert_close((actual, on_xla), (expected, in_torch), equal_nan=True)
"""


def for_op(
    node: fx.Node, values: Any, result: Any, index: int, alone: fx.Graph, tensors: Sequence[Tensor]
) -> str | None:
    op = op_name(node.target)
    if not isinstance(node.target, _torch.OpOverload):
        return for_graph(alone, tensors)
    call = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    saved, preamble = {"call": _plain(call)}, ""
    is_tuple = isinstance(result, (tuple, list))
    if op.startswith("torch2xla."):
        preamble = "import torch2xla.backend\n"
    elif not op.startswith(_BUILT_IN):
        saved["result"] = result
        blank = "torch.empty(x.shape, dtype=x.dtype, device=x.device)"
        fake = (
            f'torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: {blank}, saved["result"])'
        )
        name, signature = _torch.schema(node.target)
        preamble = _STAND_IN.format(name=name, signature=signature, fake=fake)
    expected = result[index] if is_tuple else result
    pick = (f"[{index}]" if is_tuple else "") + (".clone()" if node.target.is_view else "")
    share = tolerance(expected.dtype, expected.device)
    body = _OP.format(op=op, pick=pick, share=share)
    return _write(preamble, body, saved, op)


def for_graph(graph: fx.Graph, inputs: Sequence[Any]) -> str | None:
    return _write("", _GRAPH, {"graph": graph, "inputs": _plain(list(inputs))}, None)


def _plain(value: Any) -> Any:
    """Built-in containers in place of FX's, and tensors without autograd."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value.detach() if isinstance(value, Tensor) else value


def _write(preamble: str, body: str, saved: dict[str, Any], op: str | None) -> str | None:
    try:
        if "graph" in saved:
            saved["graph"] = serialize.dumps(saved["graph"])
        sources = Sources(saved)
        for name, converter in TABLE.custom.items():
            if name == op or (op not in TABLE.custom and name.startswith(_BUILT_IN)):
                function = sources.define(converter.fn)
                sources.blocks.append(f"torch2xla.register_converter(torch.ops.{name})({function})")
        folder = Path(tempfile.mkdtemp(prefix="torch2xla-verify-"))
        torch.save(saved, folder / "inputs.pt")
        converters = "".join(f"\n{block}\n" for block in sources.blocks)
        (folder / "reproduce.py").write_text(_HEAD + preamble + converters + body)
    except Exception as error:  # the difference itself is still worth reporting
        log.warning("Could not write a script that reproduces the difference: %r", error)
        return None
    return str(folder / "reproduce.py")
