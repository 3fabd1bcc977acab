"""Compares a function with eager, in its values and gradients."""

import torch
from torch.utils import _pytree as pytree

from tests.helpers import compile_strict, on_xla


def compiled(fn, **settings):
    torch.compiler.reset()
    settings.setdefault("dynamic", False)
    return compile_strict(fn, **settings)


def outputs_and_gradients(fn, args, grad, parameters=()):
    args = [a.detach().clone().requires_grad_(grad and is_continuous(a)) for a in args]
    outputs = pytree.tree_leaves(fn(*args))
    if not grad:
        return outputs
    generator = torch.Generator().manual_seed(0)
    tracked = [out for out in outputs if out.requires_grad]
    seeds = [torch.randn(out.shape, dtype=out.dtype, generator=generator) for out in tracked]
    leaves = [t for t in (*args, *parameters) if t.requires_grad]
    return outputs, torch.autograd.grad(tracked, leaves, seeds, materialize_grads=True)


def is_continuous(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def assert_parity(fn, *args, grad=True, reference=None, tolerance=1e-5, **settings):
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    expected = outputs_and_gradients(reference or fn, args, grad, parameters)
    with on_xla():
        actual = outputs_and_gradients(compiled(fn, **settings), args, grad, parameters)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def randn(*shape, dtype=torch.float32):
    """Seeded by its shape, so that tables of cases are the same in every run."""
    generator = torch.Generator().manual_seed(sum(shape) * 31 + len(shape))
    return torch.randn(shape, dtype=dtype, generator=generator)
