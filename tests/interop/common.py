import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from torch import nn


class Fn(nn.Module):
    """A linear layer, and a function of it and the inputs."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function

    def forward(self, *args, **kwargs):
        return self.function(self.linear, *args, **kwargs)


def tiny_bert(kind=transformers.BertModel, **overrides):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    config = transformers.BertConfig(vocab_size=50, max_position_embeddings=32, **sizes | overrides)
    return kind(config).eval()


def tiny_gpt2():
    config = transformers.GPT2Config(
        vocab_size=50,
        n_positions=32,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config).eval()


def small_convnet():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(36, 2),
    )  # fmt: skip


def array(tensor):
    return jnp.asarray(tensor.detach().numpy())


def assert_close(actual, expected, tolerance=1e-5):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def gradient_error(model, fn, params, buffers, args, pick=lambda out: out):
    """The worst parameter's error in jit(grad(...)), relative to its largest gradient."""
    out = pick(model(*args))
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), dtype=out.dtype)
    named = dict(model.named_parameters())
    found = torch.autograd.grad(out, list(named.values()), weights, materialize_grads=True)
    expected = {name: grad.numpy() for name, grad in zip(named, found, strict=True)}

    def loss(params, buffers, weights, *args):
        return (pick(fn(params, buffers, *args)[0]) * weights).sum()

    actual = jax.jit(jax.grad(loss))(params, buffers, array(weights), *map(array, args))
    assert actual.keys() == expected.keys()
    # Some gradients, such as that of attention's key bias, are zero but for rounding.
    floor = 1e-4 * max(np.abs(grad).max() for grad in expected.values())
    return max(
        np.abs(actual[name] - grad).max() / max(np.abs(grad).max(), floor)
        for name, grad in expected.items()
    )
