"""LoRA on SmolLM2, with dynamic padding and accumulation, against the stock Trainer."""

import random
import runpy
from pathlib import Path

import jax
import peft
import pytest
import torch
import transformers as hf

import torch2xla
from tests.helpers import on_xla
from tests.training.trainers import assert_same_logs, build

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 20
WORDS = "The ferry left the harbour at dawn and crossed the grey sound before the wind rose again"


def trainer(kind, folder, xla=None):
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    choose = random.Random(0)
    words = WORDS.split()
    spans = [(choose.randrange(4), choose.randint(3, 12)) for _ in range(160)]
    data = [tokenizer(" ".join(words[start : start + count])) for start, count in spans]
    torch.manual_seed(0)
    model = peft.get_peft_model(
        hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.0),
    )
    given = {"data_collator": hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)}
    steps = dict(max_steps=STEPS, warmup_steps=2, save_strategy="steps", save_steps=13)
    sizes = dict(per_device_train_batch_size=8, gradient_accumulation_steps=2)
    return build(kind, model, folder, data, xla, given, learning_rate=1e-3, **steps, **sizes)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    stock = trainer(hf.Trainer, tmp_path_factory.mktemp("stock"))
    assert len({batch["input_ids"].shape for batch in stock.get_train_dataloader()}) > 1
    stock.train()
    assert stock.state.log_history[STEPS - 1]["loss"] < stock.state.log_history[0]["loss"] - 0.5
    return stock


@pytest.mark.parametrize("place", ["one device", "mesh of eight"])
def test_it_follows_the_stock_losses_and_resumes_from_its_checkpoint(place, stock, tmp_path):
    mesh = jax.make_mesh((8,), ("data",), devices=jax.devices("cpu"))
    xla = {"mesh": mesh, "shardings": "fsdp"} if place == "mesh of eight" else {}
    xla["cache_dir"] = tmp_path / "programs"
    ours = trainer(torch2xla.Trainer, tmp_path, xla)
    with on_xla() as grown:
        ours.train()
    assert grown.xla_calls == 2 * STEPS
    assert_same_logs(ours, stock, rel=1e-3)

    resumed = trainer(torch2xla.Trainer, tmp_path, xla)
    with on_xla() as grown:
        resumed.train(f"{stock.args.output_dir}/checkpoint-13")
    assert grown.xla_calls == 2 * (STEPS - 13)
    assert_same_logs(resumed, stock, rel=1e-3, count=STEPS)


def test_the_example():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "trainer.py"))
    with on_xla():
        before, after = example["main"](["--steps", "6"])
    assert after < before
