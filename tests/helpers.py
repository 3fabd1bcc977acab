"""Ways to compile, and to prove where the work ran."""

import re
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree

import torch2xla

HEAVY_OP = re.compile(r"aten::.*(mm$|matmul|linear$|conv(olution|\dd)|attention|mkldnn_rnn|lstm)")


def compile_strict(fn, *, fullgraph=True, dynamic=None, **options):
    options = {"strict": True, "cache_dir": False, **options}
    return torch.compile(
        fn, backend="xla_jax", fullgraph=fullgraph, dynamic=dynamic, options=options
    )


@contextmanager
def counted():
    """Yields an object that, after the block, holds how much each of stats() grew."""
    before, grown = torch2xla.stats(), SimpleNamespace()
    try:
        yield grown
    finally:
        after = torch2xla.stats()
        for name in ("xla_compiles", "cache_hits", "xla_calls", "torch_calls", "traces"):
            setattr(grown, name, getattr(after, name) - getattr(before, name))
        grown.fallback_ops = {
            op: runs - before.fallback_ops.get(op, 0)
            for op, runs in after.fallback_ops.items()
            if runs > before.fallback_ops.get(op, 0)
        }


@contextmanager
def on_xla():
    """Asserts that the block ran XLA programs, and no graph or op fell back to PyTorch."""
    with counted() as grown:
        yield grown
    assert grown.xla_calls > 0, "nothing ran on XLA"
    assert grown.torch_calls == 0 and not grown.fallback_ops, grown


def exact_float32():
    """By default, cuDNN rounds the operands of convolutions and recurrent layers to TF32."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def heavy_torch_ops(fn):
    """The matmuls, convolutions and attentions that PyTorch itself runs during fn()."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn()
    return sorted({event.name for event in profile.events() if HEAVY_OP.match(event.name)})


def clone_inputs(args):
    def clone(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    return pytree.tree_map_only(torch.Tensor, clone, args)


def assert_matches_eager(fn, *args, grad=False, kernels=True, **tolerances):
    """fn gives eager's outputs and input mutations wholly on XLA, and with `grad` its gradients."""

    def outcome(run):
        inputs = clone_inputs(args)
        outputs = run(*inputs)
        if not grad:
            return outputs, inputs
        tracked = [t for t in pytree.tree_leaves(outputs) if getattr(t, "requires_grad", False)]
        leaves = [t for t in pytree.tree_leaves(inputs) if getattr(t, "requires_grad", False)]
        leaves += list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
        generator = torch.Generator().manual_seed(1)
        tangents = [torch.randn(t.shape, dtype=t.dtype, generator=generator).to(t) for t in tracked]
        return outputs, inputs, torch.autograd.grad(tracked, leaves, tangents, allow_unused=True)

    expected = outcome(fn)
    with on_xla():
        actual = outcome(compile_strict(fn, kernels=kernels))
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def relative_error(actual, expected):
    """The largest difference, as a share of the largest expected value."""
    return ((actual - expected).abs().max() / expected.abs().max()).item()
