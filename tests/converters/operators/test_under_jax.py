"""Converters also trace under a user's own JAX: 32-bit mode, grad, vmap and symbolic sizes."""

import jax
import numpy as np
import torch
import torch.nn.functional as F

import torch2xla


class Mixed(torch.nn.Module):
    def forward(self, x, ids):
        n = x.shape[0]
        y = x.clone()
        y[1:, :2] = x[:-1, 2:]
        y[0] = x[-1]
        parts = [
            F.embedding(ids, x, padding_idx=1),
            x[ids] / 3 + torch.arange(n)[:, None],
            x.gather(0, ids[:, None].expand(n, 4)),
            x.index_add(0, ids, y).cumsum(0),
            x.scatter_add(0, ids[:, None].repeat(1, 4), y),
            x.relu() + x.abs() + x.clamp(0, 1) + x.maximum(y) + F.gelu(x) + F.elu(x),
            x.clamp_max(0) + x.clamp(x * 0, y.abs() + 1) + x.clamp_max(x * 0),
            x.max(1, keepdim=True).values + x.amin(0) + x.logsumexp(0) + x.var(0) + x.mean(),
            x.topk(2).values.repeat(1, 2) + x.sort(0).values + x.argmax(0),
            x.tril().roll(1, 0).flip(0) + x.norm(dim=1, keepdim=True),
            torch.stack(x.unbind(1), 1).masked_fill(x > 1, 2.0) + torch.cat(x.split(2, 1)[::-1], 1),
        ]
        return torch.stack(parts)


def inputs(n):
    x = torch.randn(n, 4)
    x[1, 1] = 0  # where relu, abs and clamp have corners
    return x, torch.randint(n, (n,))


def arrays(args):
    return [jax.numpy.asarray(a.detach().numpy()) for a in args]


def test_grad_and_vmap_in_32_bit_mode():
    assert not jax.config.jax_enable_x64
    model, (x, ids) = Mixed(), inputs(5)
    fn, params, buffers = torch2xla.to_jax(model, (x, ids))
    weights = torch.randn(model(x, ids).shape)

    def loss(x, ids):
        return (fn(params, buffers, x, ids)[0] * weights.numpy()).sum()

    values, grads = jax.jit(jax.vmap(jax.value_and_grad(loss)))(*arrays((x[None], ids[None])))
    expected = (model(x.requires_grad_(), ids) * weights).sum()
    np.testing.assert_allclose(values[0], expected.item(), rtol=1e-4)
    np.testing.assert_allclose(grads[0], torch.autograd.grad(expected, x)[0], atol=1e-4)


def test_symbolic_sizes():
    rows = torch.export.Dim("rows", min=3)
    exported = torch2xla.export(Mixed(), inputs(5), dynamic_shapes=({0: rows}, {0: rows}))
    args = inputs(7)
    np.testing.assert_allclose(exported.call(*arrays(args)), Mixed()(*args), atol=1e-5)
