"""A streaming chat of several turns, each continuing from the cache of the one before."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

import torch2xla

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is a lighthouse for?", "Who used to look after one?", "Write a line about it."]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="run in plain PyTorch")
    parser.add_argument("--tokens", type=int, default=64, help="the longest reply")
    args = parser.parse_args(argv)
    start = time.perf_counter()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if not args.eager:
        model = torch2xla.wrap(model)

    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    cache, messages = DynamicCache(config=model.config), []
    for question in QUESTIONS:
        print(f"> {question}")
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        tokens = model.generate(
            **prompt, cache=cache, streamer=streamer, max_new_tokens=args.tokens
        )
        reply = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})

    print(f"Total time: {time.perf_counter() - start:.1f} s")
    return messages


if __name__ == "__main__":
    main()
