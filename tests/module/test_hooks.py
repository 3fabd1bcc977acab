"""Each hook fires once, in eager's order, whenever it was added."""

import pytest
import torch
from torch import nn
from torch.nn.modules import module as everywhere
from torch.testing import assert_close

from tests.helpers import counted, heavy_torch_ops, on_xla
from torch2xla import wrap


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))


def history(prepare):
    """What fired, what came out and whether XLA ran, as hooks come and go between calls."""
    model, fired, calls = make_model(), [], []
    run, x = prepare(model), torch.randn(2, 3, requires_grad=True)
    for name, module in model.named_modules():
        module.label = name

    def note(kind, change=lambda *_: None):
        def hook(module, *values):
            fired.append((kind, module.label))
            return change(*values)

        return hook

    def call():
        fired.clear()
        with counted() as grown:
            out = run(x)
            calls.append((list(fired), out, torch.autograd.grad(out.sum(), x), list(fired)))
        assert grown.xla_calls > 0 or run is model

    additions = [
        lambda: run.register_forward_pre_hook(note("pre", lambda args: args[0] + 1)),
        lambda: model[0].register_forward_hook(note("forward", lambda args, out: -out)),
        lambda: model.register_forward_hook(note("forward kwargs"), with_kwargs=True),
        lambda: run[2].register_forward_pre_hook(note("pre kwargs"), with_kwargs=True),
        lambda: everywhere.register_module_forward_hook(note("global forward")),
        lambda: everywhere.register_module_forward_pre_hook(note("global pre")),
        lambda: run.register_full_backward_hook(note("backward")),
        lambda: model[2].register_full_backward_pre_hook(
            note("backward pre", lambda g: (g[0] * 2,))
        ),
        lambda: everywhere.register_module_full_backward_hook(note("global backward")),
    ]
    handles = []
    try:
        call()
        for add in additions:
            handles.append(add())
            call()
        for group in (handles[::2], handles[1::2]):
            for handle in group:
                handle.remove()
            call()
    finally:
        for handle in handles:
            handle.remove()
    return calls


def test_all_kinds_fire_in_eagers_order_as_they_come_and_go():
    expected = history(lambda model: model)
    assert len(expected[-3][3]) == 18
    for ours, theirs in zip(history(wrap), expected, strict=True):
        assert (ours[0], ours[3]) == (theirs[0], theirs[3])
        assert_close(ours[1:3], theirs[1:3])


@torch.no_grad()
def test_top_hooks_join_the_graph_and_forward_skips_them():
    model, x, seen = make_model(), torch.randn(2, 3), []
    fast = wrap(model, fullgraph=True)
    fast.register_forward_hook(lambda module, args, out: seen.append(module) or out * 2)
    with on_xla() as grown:
        called, direct = fast(x), fast.forward(x)
    assert grown.xla_calls == 2
    assert len(seen) == 1 and seen[0] is model
    assert_close((called, direct), (model(x), model.forward(x)))


@torch.no_grad()
def test_a_hook_that_cannot_be_traced_leaves_the_layers_on_xla():
    model, x, seen = make_model(), torch.randn(2, 3), []
    model[0].register_forward_hook(torch.compiler.disable(lambda m, args, out: seen.append(out)))
    fast = wrap(model)
    assert_close(fast(x), model(x))
    assert_close(seen[0], seen[1])
    assert heavy_torch_ops(lambda: fast(x)) == []


@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
@torch.no_grad()
def test_a_late_hook_is_seen_under_a_delaying_stance(stance):
    model, x = make_model(), torch.randn(2, 3)
    fast = wrap(model)
    with torch.compiler.set_stance(stance):
        fast(x), fast(x)
        model[0].register_forward_hook(lambda module, args, out: -out)
        assert_close(fast(x), model(x))
