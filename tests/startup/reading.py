"""Dynamo's graphs and guards for a call, with and without the copying of repeated blocks."""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from torch import fx

from torch2xla._compat import _torch
from torch2xla.frontend import frames
from torch2xla.frontend.compiler import Entry, call
from torch2xla.frontend.settings import Settings
from torch2xla.graph.capture import module_path
from torch2xla.graph.spec import describe

needs_copying = pytest.mark.skipif(_torch.IS_BEFORE_2_14, reason="needs torch 2.14")
_SERIAL = re.compile(r"(?<=__builtins_dict___)\d+|_\d+_c\d+")


@dataclass
class Reading:
    graphs: list = field(default_factory=list)
    guards: set = field(default_factory=set)
    # By the name of the module's class.
    copied: Counter = field(default_factory=Counter)


def _kind(guard):
    return guard.create_fn_name().replace("CONSTANT_MATCH", "EQUALS_MATCH")


def rows(graph):
    names = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            names[node] = node._dynamo_source.name, str(describe(node.meta.get("example_value")))
            continue
        names[node] = len([name for name in names.values() if isinstance(name, int)])
        target = getattr(node.target, "__name__", node.target)
        arguments = fx.node.map_arg((node.args, node.kwargs), names.get)
        value = node.meta.get("example_value")
        tracked = getattr(value, "requires_grad", None)
        yield target, str(arguments), str(describe(value)), tracked, module_path(node)


@contextlib.contextmanager
def copies():
    """Counts the blocks that are copied meanwhile."""
    from torch2xla.frontend.repeats.replay import Replay

    counts, run = Counter(), Replay.run

    def counted(self, module, update):
        result = run(self, module, update)
        counts[type(module.value).__name__] += 1
        return result

    with mock.patch.object(Replay, "run", counted):
        yield counts


def read(model, args, kwargs, dynamic=None):
    reading = Reading()

    def backend(module, examples, options):
        reading.graphs.append(list(rows(module.graph)))
        guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
        reading.guards |= {(_SERIAL.sub("", guard.name), _kind(guard)) for guard in guards}
        return module

    torch.compiler.reset()
    with copies() as reading.copied:
        Entry(call, Settings(dynamic=dynamic), backend)(model, args, kwargs)
    return reading


def assert_read_as_usual(model, *args, dynamic=None, is_maker=False, **kwargs):
    """Gives the count of copied blocks. A maker gives a new model for each of the two readings."""
    make = model if is_maker else lambda: model
    with mock.patch.object(frames, "_blocks_read_once", lambda code: contextlib.nullcontext()):
        usual = read(make(), args, kwargs, dynamic)
    ours = read(make(), args, kwargs, dynamic)
    assert not usual.copied and usual.graphs
    assert len(ours.graphs) == len(usual.graphs)
    for graph, expected in zip(ours.graphs, usual.graphs, strict=True):
        for row, expected_row in zip(graph, expected, strict=True):
            assert row == expected_row, f"{row}\n{expected_row}"
    # A copy checks an object that all blocks share in full, where Dynamo checks that it is shared.
    guarded = {name for name, _ in ours.guards}
    missing = {
        (name, kind)
        for name, kind in usual.guards - ours.guards
        if not (kind == "DUPLICATE_INPUT" and name in guarded)
    }
    assert not missing, sorted(missing)[:8]
    return ours.copied
