"""Forms that the CPU backend does not use, and the converters under JAX's own transforms."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tests.converters.layers.cases import CASES
from tests.converters.layers.parity import randn
from torch2xla.compiler.lowering.pipeline import prepare
from torch2xla.compiler.lowering.walker import Walker
from torch2xla.converters import Target
from torch2xla.graph.capture import capture


def lowered(fn, args, platform):
    flat = torch.func.functionalize(lambda *args: pytree.tree_leaves(fn(*args)))
    target = Target(platform)
    graph = prepare(capture(make_fx(flat)(*args)), {}, target)
    return lambda *arrays: Walker(target).run(graph, arrays)


def assert_close(arrays, tensors, tolerance=1e-5):
    for array, tensor in zip(arrays, tensors, strict=True):
        np.testing.assert_allclose(array, tensor.detach().numpy(), rtol=tolerance, atol=tolerance)


def test_max_pool_backward_for_tpu():
    x, settings = randn(2, 2, 7, 8).round(), ((3, 2), (2, 1), (1, 1), (1, 2), True)
    out, indices = F.max_pool2d(x, *settings, return_indices=True)

    def backward(grad, x, indices):
        return torch.ops.aten.max_pool2d_with_indices_backward(grad, x, *settings, indices)

    args = randn(*out.shape), x, indices
    actual = jax.jit(lowered(backward, args, "tpu"))(*(a.numpy() for a in args))
    assert_close(actual, [backward(*args)])


def test_experts_as_ragged_products():
    pytest.importorskip("transformers.integrations.moe")
    ops = torch.ops.transformers

    def experts(x, weights, ends, grad):
        backward = ops.grouped_mm_fallback_backward(x, weights, ends, grad)
        return ops.grouped_mm_fallback(x, weights, ends), *backward

    args = randn(9, 5), randn(3, 5, 4), torch.tensor([2, 2, 7], dtype=torch.int32), randn(9, 4)
    actual = jax.jit(lowered(experts, args, "any"))(*(a.numpy() for a in args))
    assert_close(actual, experts(*args))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_in_32_bits_under_grad_vmap_and_export(name):
    fn, args, grad = CASES[name]
    function, arrays = lowered(fn, args, "any"), [a.contiguous().numpy() for a in args]
    jax.eval_shape(jax.vmap(function), *(a[None] for a in arrays))
    jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arrays)
    if not grad or any(a.dtype not in (torch.float32, torch.int64) for a in args):
        return

    def total(outputs):
        """A weighted sum of the floating-point outputs, in either library."""
        floats = [out.real for out in outputs if "int" not in str(out.dtype)]
        convert = torch.Tensor.numpy if isinstance(floats[0], jax.Array) else torch.as_tensor
        return sum((out * convert(randn(*out.shape))).sum() for out in floats)

    x = args[0].clone().requires_grad_()
    expected = torch.autograd.grad(total(pytree.tree_leaves(fn(x, *args[1:]))), x)
    actual = jax.jit(jax.grad(lambda *arrays: total(function(*arrays))))(*arrays)
    compared = x != -torch.inf  # in a pooling window of these alone, the padding may win
    assert_close([np.asarray(actual)[compared]], [expected[0][compared]], 1e-4)


@pytest.mark.parametrize("bag", [False, True])
def test_gradients_scaled_by_frequency_under_jax_grad(bag):
    weight, ids = randn(4, 3).requires_grad_(), torch.tensor([[1, 1, 3], [1, 0, 3]])

    def total(weight, ids):
        if bag:
            return F.embedding_bag(ids, weight, mode="sum", scale_grad_by_freq=True).sum()
        return F.embedding(ids, weight, scale_grad_by_freq=True).sum()

    function = lowered(total, (weight.detach(), ids), "any")
    actual = jax.grad(lambda weight: function(weight, ids.numpy())[0])(weight.detach().numpy())
    # Each row that is used gets 1, however often.
    assert_close([actual], [torch.tensor([1.0, 1, 0, 1])[:, None].expand(4, 3)])
