"""LoRA fine-tuning with torch2xla.Trainer, which runs each step as one XLA program.

--mesh splits the weights and each batch over all of JAX's devices. To try that on a CPU, set
XLA_FLAGS=--xla_force_host_platform_device_count=8.
"""

import argparse
import itertools
import tempfile

import jax
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
    set_seed,
)

import torch2xla

MODEL = "distilbert/distilgpt2"
HARBOURS = ["Bergen", "Cadiz", "Dover", "Genoa", "Kiel", "Oban", "Riga", "Split", "Tromso", "Vigo"]
WEATHER = ["calm sea", "fog until noon", "a fair wind", "rain and a heavy swell"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--mesh", action="store_true")
    args = parser.parse_args(argv)
    set_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    voyages = itertools.product(HARBOURS, WEATHER)
    data = [
        tokenizer(f"Log of the voyage to {to}: {weather}, all well.") for to, weather in voyages
    ]
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora)
    xla = {}
    if args.mesh:
        xla = {"mesh": jax.make_mesh((jax.device_count(),), ("data",)), "shardings": "fsdp"}

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=8,  # on a mesh, the batch of all its devices together
            gradient_accumulation_steps=2,
            learning_rate=3e-3,
            logging_steps=5,
            use_cpu=True,
        )
        trainer = torch2xla.Trainer(
            model,
            settings,
            data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=data[:32],
            eval_dataset=data[32:],
            xla=xla,
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]

    print(f"Loss on two harbours that it has not seen: {before:.2f} before, {after:.2f} after")
    return before, after


if __name__ == "__main__":
    main()
