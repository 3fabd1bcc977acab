"""Exports a chat model's `generate` to one file, and answers questions with JAX alone.

python examples/generate_without_torch.py export chat/ [--int8]
python examples/generate_without_torch.py serve chat/ "What is the capital of France?"

Serving needs only jax, flatbuffers and tokenizers.
"""

import argparse
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
PROMPT_LIMIT = 64


def export(folder, int8, tokens):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import torch2xla

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if int8:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    # Only the shapes count: they are the most that a request may have.
    example = torch.ones(1, PROMPT_LIMIT, dtype=torch.long)
    inputs = {"input_ids": example, "attention_mask": example}
    exported = torch2xla.export_generate(model, inputs, max_new_tokens=tokens)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    size = (folder / "generate.bin").write_bytes(exported.serialize())
    print(f"Wrote {size / 1e6:.0f} MB to {folder}")


def serve(folder, questions):
    import jax
    import numpy as np
    from tokenizers import Tokenizer

    generate = jax.export.deserialize(bytearray((folder / "generate.bin").read_bytes())).call
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # XLA compiles for each shape, so every prompt is padded to the same one.
    tokenizer.enable_padding(direction="left", length=PROMPT_LIMIT)
    for question in questions:
        prompt = tokenizer.encode(TEMPLATE.format(question))
        tokens = generate(np.int32([prompt.ids]), np.int32([prompt.attention_mask]))
        print(question, "->", tokenizer.decode(tokens[0, PROMPT_LIMIT:].tolist()))
    print("torch imported:", "torch" in sys.modules)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["export", "serve"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="*", default=["What is the capital of France?"])
    parser.add_argument("--int8", action="store_true", help="quantize the weights with torchao")
    parser.add_argument("--tokens", type=int, default=48, help="the longest answer")
    options = parser.parse_args()
    if options.action == "export":
        export(options.folder, options.int8, options.tokens)
    else:
        serve(options.folder, options.questions)
