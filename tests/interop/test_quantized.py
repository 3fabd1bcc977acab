"""torchao's weights go to JAX as they are stored."""

import copy

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import torch2xla
from tests.converters.layers.test_quantized import CONFIGS, quantization
from tests.interop.common import array, assert_close

KINDS = {name: config for name, config in CONFIGS.items() if config}
KINDS["float8"] = quantization.Float8WeightOnlyConfig


def network(kind=None, bias=True):
    model = nn.Sequential(nn.Linear(512, 128, bias), nn.Tanh(), nn.Linear(128, 64, bias)).eval()
    if kind:
        quantization.quantize_(model, KINDS[kind]())
    return model


@pytest.mark.parametrize(
    "kind", [k if k == "int8" else pytest.param(k, marks=pytest.mark.slow) for k in KINDS]
)
def test_every_bridge_gives_eagers_answer_from_small_weights(kind):
    model, x = network(kind), torch.randn(3, 512)
    full_size = sum(4 * weight.numel() for weight in model.parameters())
    fn, params, buffers = torch2xla.to_jax(model, (x,))
    assert list(params) == ["0.bias", "2.bias"] and buffers["0.weight.qdata"].itemsize == 1
    assert sum(part.nbytes for part in buffers.values()) < 0.4 * full_size
    assert_close(jax.jit(fn)(params, buffers, array(x))[0], model(x))
    assert_close(torch2xla.to_flax(model, (x,))(array(x)), model(x))

    data = torch2xla.export(model, (x[:1],)).serialize()
    program = jax.jit(jax.export.deserialize(data).call).lower(array(x[:1])).compile()
    assert_close(program(array(x[:1])), model(x[:1]))
    assert len(data) < 0.5 * full_size
    assert "f32[128,512]{1,0} constant" not in program.as_text()
    if kind != "float8":
        assert program.memory_analysis().temp_size_in_bytes < 0.4 * full_size

    sizes = ({0: torch.export.Dim("batch")},)
    exported = torch2xla.export(model, (x,), dynamic_shapes=sizes, embed_weights=False)
    assert_close(exported.call(params, buffers, array(x[:2])), model(x[:2]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "bias"),
    [("int8", True), ("int8 activations", True), ("int8 activations", False)],
)
def test_gradients_are_torchs(kind, bias):
    """Rounded activations pass none, though their scale is a smooth function of the input."""
    model, x = network(kind, bias), torch.randn(3, 512, requires_grad=True)
    fn, params, buffers = torch2xla.to_jax(model, (x,))
    gradient = jax.grad(lambda params, x: fn(params, buffers, x)[0].sum(), (0, 1))
    of_params, of_x = jax.jit(gradient)(params, array(x))
    tensors = [x, *map(model.get_parameter, of_params)]
    expected = torch.autograd.grad(model(x).sum() + 0 * x.sum(), tensors, materialize_grads=True)
    for actual, wanted in zip([of_x, *of_params.values()], expected, strict=True):
        assert_close(actual, wanted)


def test_flax_leaves_the_parts_out_of_training_and_writes_them_back():
    model, other, x = network("int8"), network("int8"), torch.randn(3, 512)
    module = torch2xla.to_flax(model, (x,))
    assert module[0].weight.qdata[...].dtype == np.int8
    assert len(jax.tree.leaves(nnx.state(module, nnx.Param))) == 2
    module.write_back(other)
    assert torch.equal(other(x), model(x))
    with pytest.raises(torch2xla.Error, match=r"0\.weight\.qdata"):
        module.write_back(network())


def test_a_tied_weight_appears_once_and_the_model_keeps_it():
    first = nn.Linear(64, 64)
    quantization.quantize_(first, KINDS["int8"]())
    model, x = nn.Sequential(first, copy.deepcopy(first)), torch.randn(2, 64)
    weight = model[1].weight = first.weight
    fn, params, buffers = torch2xla.to_jax(model, (x,))
    assert all(name.startswith("0.weight.") for name in buffers)
    halved = {**buffers, "0.weight.scale": buffers["0.weight.scale"] / 2}
    assert model[0].weight is model[1].weight is weight
    weight.scale /= 2
    assert_close(fn(params, halved, array(x))[0], model(x))


def test_a_trainable_subclass_is_refused():
    model = network("int8")
    model[0].weight.requires_grad_(True)
    with pytest.raises(torch2xla.Error, match=r"0\.weight is a trainable Int8Tensor"):
        torch2xla.to_jax(model, (torch.randn(3, 512),))
