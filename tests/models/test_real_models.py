"""Whole models: pretrained ones in inference, and twenty steps of training."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

from tests.helpers import compile_strict, heavy_torch_ops, on_xla
from torch2xla.tools.cli.check import largest_error
from torch2xla.tools.cli.models import from_hugging_face

PRETRAINED = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "openai/whisper-tiny",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETRAINED)
@torch.no_grad()
def test_a_pretrained_model_matches_eager_wholly_on_xla(name):
    model, inputs = from_hugging_face(name)
    expected, compiled = model(**inputs), compile_strict(model)
    with on_xla():
        error = largest_error(compiled(**inputs), expected)
        assert heavy_torch_ops(lambda: compiled(**inputs)) == []
    print(f"{name}: {error:.1e}")
    assert error <= 1e-4


def assert_training_follows_eager(model, make_optimizer, loss_of, batches):
    def losses(model, run):
        optimizer = make_optimizer(model.parameters())
        for batch in batches:
            optimizer.zero_grad()
            (loss := loss_of(run, batch)).backward()
            optimizer.step()
            yield loss.detach()

    reference = copy.deepcopy(model.train())
    with on_xla() as grown:
        actual = list(losses(model, compile_strict(model)))
    assert (grown.xla_compiles, grown.xla_calls) == (2, 2 * len(batches))
    assert_close(actual, list(losses(reference, reference)), rtol=1e-4, atol=1e-5)
    assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)
    assert actual[-1] < actual[0]


@pytest.mark.slow
def test_a_small_llama_trains_as_in_eager():
    sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2)
    assert_training_follows_eager(
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)),
        lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
        lambda run, ids: run(input_ids=ids, labels=ids, use_cache=False).loss,
        [*torch.randint(64, (4, 2, 12))] * 5,
    )


@pytest.mark.slow
def test_resnet_18_trains_as_in_eager():
    from torchvision.models import resnet18

    # In float32, two eager runs that differ by a rounding part ways too, as ReLUs flip.
    images = torch.randn(4, 4, 3, 64, 64, dtype=torch.float64)
    assert_training_follows_eager(
        resnet18(num_classes=10).double(),
        lambda parameters: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9),
        lambda run, batch: nn.functional.cross_entropy(run(batch[0]), batch[1]),
        [*zip(images, torch.randint(10, (4, 4)), strict=True)] * 5,
    )
