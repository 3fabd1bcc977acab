"""LoRA fine-tuning with PEFT and Trainer, then saving, reloading and generating."""

import argparse
import tempfile
import time

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

import torch2xla

MODEL = "distilbert/distilgpt2"
HARBOURS = ["Bergen", "Cadiz", "Dover", "Genoa", "Kiel", "Oban", "Riga", "Split"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="run in plain PyTorch")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args(argv)
    accelerate = (lambda model: model) if args.eager else torch2xla.wrap
    start = time.perf_counter()
    set_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [f"Log of the voyage to {name}: calm sea, fair wind, all well." for name in HARBOURS]
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    model = accelerate(get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora))

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=4,
            learning_rate=3e-3,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        data = [tokenizer(text) for text in texts]
        trainer = Trainer(model, settings, data_collator=collator, train_dataset=data)
        loss = trainer.train().training_loss
        trainer.save_model()
        reloaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL), folder)

    prompt = tokenizer("Log of the voyage to Malmo:", return_tensors="pt")
    tokens = accelerate(reloaded).generate(
        **prompt, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id
    )
    print(f"Mean loss {loss:.3f}\n{tokenizer.decode(tokens[0])}")
    print(f"Total time: {time.perf_counter() - start:.1f} s")
    return reloaded, prompt, tokens


if __name__ == "__main__":
    main()
