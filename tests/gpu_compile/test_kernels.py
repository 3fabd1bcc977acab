"""Kernels and temporaries, beside the same models in plain JAX."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from benchmarks import kernels
from tests.gpu_compile.common import needs_compiler

pytestmark = pytest.mark.slow

TINY = {
    "llama1b": dict(
        shape=(2, 8),
        **dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2),
        **dict(num_attention_heads=4, num_key_value_heads=2),
    ),
    "resnet50": dict(shape=(4, 32), depths=[2, 1], hidden_sizes=[16, 32], embedding_size=8),
}


@needs_compiler
@pytest.mark.parametrize("name", kernels.CASES)
def test_within_reach_of_plain_jax(name, record_property):
    with torch.device("meta"):
        case = kernels.CASES[name]()
    ours, plain = kernels.plan_ours(case), kernels.plan_plain(case)
    record_property("kernels", (ours.kernels, plain.kernels))
    record_property("megabytes", (ours.temporary_bytes // 10**6, plain.temporary_bytes // 10**6))
    assert ours.kernels <= kernels.TARGET * plain.kernels
    assert ours.temporary_bytes <= kernels.TARGET * plain.temporary_bytes


@pytest.mark.parametrize("name", kernels.CASES)
def test_the_plain_models_are_the_same_models(name):
    case = kernels.CASES[name](**TINY[name.removesuffix("-train")])
    model = case.model.float()
    case.inputs.update({k: x.float() for k, x in case.inputs.items() if x.is_floating_point()})
    function, args, donated = case.plain(lambda x: jnp.array(x.detach().numpy()), "xla")
    if case.optimizer is None:
        expected = model(**case.inputs).logits.detach()
        np.testing.assert_allclose(function(*args), expected, atol=1e-4)
        return
    for _ in range(3):
        loss, *state = function(*args)
        args = *state, *args[donated:]
        case.optimizer.zero_grad()
        (expected := model(**case.inputs).loss).backward()
        case.optimizer.step()
        assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
