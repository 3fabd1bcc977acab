"""Whole models against eager, in inference and in training, with the heavy ops all on XLA."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import torch2xla
from tests.models.zoo import ZOO

QUICK = ("llama",)
HEAVY_OP = re.compile(
    r"::.*(mm$|mm_|matmul|linear$|conv(?!ert)|attention|encoder_layer|einsum|lstm|rnn|gru)"
)


def without_randomness(model):
    """Random draws match eager only in distribution, so training mode is compared without them."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if re.search("drop", name) and isinstance(value, float):
                setattr(module, name, 0.0)
    return model


def call(model, inputs):
    result = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    leaves = pytree.tree_leaves(result)
    return [t for t in leaves if isinstance(t, torch.Tensor) and t.is_floating_point()]


def infer(model, inputs):
    with torch.no_grad():
        return dict(enumerate(call(model.eval(), inputs)))


def train(model, inputs):
    outputs = [out for out in call(model.train(), inputs) if out.requires_grad]
    generator = torch.Generator().manual_seed(0)
    torch.autograd.backward(outputs, [torch.randn(o.shape, generator=generator) for o in outputs])
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert grads
    return {**dict(enumerate(outputs)), **grads, **dict(model.named_buffers())}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    # A gradient that is zero in exact arithmetic holds only the rounding errors of larger ones.
    noise = 1e-6 * max(t.abs().max().item() for t in expected.values() if t.is_floating_point())
    for name, wanted in expected.items():
        atol = 1e-4 * wanted.abs().max().item() + noise if wanted.is_floating_point() else 0
        torch.testing.assert_close(
            actual[name], wanted, rtol=0, atol=atol, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize("run", [infer, train])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in ZOO]
)
def test_matches_eager_on_xla(name, run):
    torch.manual_seed(0)
    model, inputs = ZOO[name]()
    reference = copy.deepcopy(without_randomness(model))
    state = copy.deepcopy(model.state_dict())
    expected = run(reference, inputs)

    model.compile(backend="xla_jax", options={"strict": True})
    with torch._dynamo.config.patch(allow_rnn=True):
        run(model, inputs)
        # Tracing shows up in a profile too, so the second call is the one examined.
        model.zero_grad()
        model.load_state_dict(state)
        calls = torch2xla.stats().xla_calls
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            actual = run(model, inputs)

    assert_same(actual, expected)
    assert torch2xla.stats().xla_calls > calls
    assert not {event.name for event in profile.events() if HEAVY_OP.search(event.name)}
