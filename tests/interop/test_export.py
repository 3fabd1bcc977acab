import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import torch2xla
from tests.interop.common import Fn, array, assert_close, small_convnet, tiny_bert, tiny_gpt2

FIXTURES = Path(__file__).parents[1] / "fixtures"

SERVER = """
import sys, jax, numpy as np
program = jax.export.deserialize(bytearray(open("bert.bin", "rb").read()))
for name in sys.argv[1:]:
    ids, mask = np.load(name)
    np.save(name, program.call(ids, attention_mask=mask)["last_hidden_state"])
assert "torch" not in sys.modules
"""


def padded(batch, length):
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
    return torch.randint(1, 50, (batch, length)), mask


def full_bert():
    return transformers.BertModel(transformers.BertConfig()).eval()


@pytest.mark.parametrize("build", [tiny_bert, pytest.param(full_bert, marks=pytest.mark.slow)])
def test_bert_runs_at_other_sizes_in_a_process_without_torch(build, tmp_path):
    model, (ids, mask) = build(), padded(2, 6)
    sizes = {0: Dim("batch"), 1: Dim("length", max=32)}
    shapes = {"input_ids": sizes, "attention_mask": sizes}
    exported = torch2xla.export(model, (ids,), {"attention_mask": mask}, shapes)
    assert str(exported.in_avals[0]) == "int32[batch,length]"
    (tmp_path / "bert.bin").write_bytes(exported.serialize())
    requests = {"a.npy": padded(1, 11), "b.npy": padded(3, 32)}
    for name, request in requests.items():
        np.save(tmp_path / name, torch.stack(request).int().numpy())
    subprocess.run([sys.executable, "-c", SERVER, *requests], cwd=tmp_path, check=True)
    for name, (ids, mask) in requests.items():
        expected = model(ids, attention_mask=mask).last_hidden_state
        print("largest difference", np.abs(np.load(tmp_path / name) - array(expected)).max())
        assert_close(np.load(tmp_path / name), expected, 1e-4)
    with pytest.raises(ValueError, match="length"):
        exported.call(*[array(padded(1, 33)[0])], attention_mask=array(padded(1, 33)[1]))


@pytest.mark.slow
def test_gpt2_with_weights_passed_in_for_every_platform():
    model, ids = tiny_gpt2(), torch.randint(50, (2, 5))
    shapes = {"input_ids": {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, "use_cache": None}
    platforms = ("cpu", "cuda", "tpu")
    exported = torch2xla.export(model, (ids,), {"use_cache": False}, shapes, platforms, False)
    exported = jax.export.deserialize(exported.serialize())
    assert exported.platforms == platforms
    _, params, buffers = torch2xla.to_jax(model, (ids,))
    ids = torch.randint(50, (3, 9))
    assert_close(exported.call(params, buffers, array(ids))["logits"], model(ids).logits)
    assert jnp.isnan(exported.call(params, buffers, array(ids) + 50)["logits"]).all()


def test_dynamic_images():
    model = nn.Sequential(*small_convnet()[:4], nn.Hardswish(), nn.AdaptiveAvgPool2d(1)).eval()
    shapes = ({0: Dim("batch"), 2: 2 * Dim("half", min=4, max=64)},)
    exported = torch2xla.export(model, (torch.randn(2, 3, 8, 8),), dynamic_shapes=shapes)
    x = torch.randn(5, 3, 12, 8)
    assert_close(exported.call(array(x)), model(x))


def test_sizes_used_as_numbers_and_constant_arguments():
    class Model(nn.Module):
        def forward(self, x, power):
            return x[1:].pow(power) / x.shape[0] ** 0.5 + x.shape[0], x.max(0), x.shape[0]

    shapes = ({0: Dim("rows", min=3)}, None)
    exported = torch2xla.export(Model(), (torch.randn(4, 2), 2), dynamic_shapes=shapes)
    x = torch.randn(6, 2)
    scaled, (peak, _), rows = jax.export.deserialize(exported.serialize()).call(array(x))
    assert_close(scaled, Model()(x, 2)[0])
    assert_close(peak, x.amax(0))
    assert rows == 6


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_exports_for_a_platform_that_is_not_here(platform):
    exported = torch2xla.export(
        small_convnet().eval(), (torch.randn(1, 3, 8, 8),), None, None, [platform]
    )
    assert exported.platforms == (platform,) and "stablehlo.convolution" in exported.mlir_module()


def test_refusals():
    x, huge = torch.ones(2, 4), nn.Module()
    huge.weight = nn.Parameter(torch.zeros(1).expand(2**29 + 1))
    with pytest.raises(torch2xla.Error, match=r"(?s)2 GB.*embed_weights=False"):
        torch2xla.export(huge, (x,))
    with pytest.raises(torch2xla.Error, match="cpu, cuda, tpu"):
        torch2xla.export(nn.Linear(4, 4), (x,), platforms=["gpu"])
    with pytest.raises(torch2xla.Error, match=r"(?s)dynamic_shapes does not fit.*width"):
        torch2xla.export(nn.Linear(4, 4), (x,), dynamic_shapes=({1: Dim("width")},))
    with pytest.raises(torch2xla.Error, match="eval mode"):
        torch2xla.export(Fn(lambda _, x: nn.functional.dropout(x)), (x,))
    with pytest.warns(UserWarning, match="model.eval"):
        torch2xla.export(nn.BatchNorm1d(4), (x,))


def test_a_program_from_the_first_release_still_opens():
    """An Embedding(5, 2) whose table counts up from 0, then a ReLU, with a dynamic length."""
    program = jax.export.deserialize(bytearray((FIXTURES / "exported-0.1.0.bin").read_bytes()))
    assert program.call(np.array([4, 0, 1], np.int32)).tolist() == [[8, 9], [0, 1], [2, 3]]
