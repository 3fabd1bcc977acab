"""A language model's loss is part of its one graph."""

import pytest
import torch

import torch2xla
from tests.helpers import on_xla
from tests.module.tiny_models import prompts, tiny

OTHERS = ("llama", "qwen2", "gemma2", "opt", "bloom", "gpt_neox", "falcon", "gptj", "t5")


@pytest.mark.parametrize(
    "kind", ["gpt2", *(pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS)]
)
def test_a_loss_stays_one_graph(kind):
    model, batch = tiny(kind), prompts(5, 3, side="right")
    batch["labels"] = batch["input_ids"]
    ignored = set(torch._dynamo.config.ignore_logging_functions)
    with torch.no_grad(), on_xla() as grown:
        loss = torch2xla.wrap(model, strict=True, cache_dir=False)(**batch).loss
    assert grown.xla_calls == 1
    assert set(torch._dynamo.config.ignore_logging_functions) == ignored
    torch.testing.assert_close(loss, model(**batch).loss.detach())


@pytest.mark.slow
def test_a_loss_has_one_backward_graph():
    model, ids = tiny("gpt2"), prompts(5, 5)["input_ids"]
    with on_xla() as grown:
        torch2xla.wrap(model, strict=True, cache_dir=False)(ids, labels=ids).loss.backward()
    assert grown.xla_calls == 2
    expected = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)
