"""Times a token of exported SmolLM2-135M against one through `wrap`, in alternating calls.

python -m benchmarks.export_generate [--int8]

A token's time is the difference between a long and a short call, for each token more.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
import transformers as hf

import torch2xla

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, and from the top of them he could see"
)


def contenders(model: Any, inputs: Any, counts: tuple[int, int]) -> dict[Any, Callable[[], Any]]:
    """Each gives eager's tokens. The exported one is loaded from its bytes, as a server would."""
    fast, runs = torch2xla.wrap(model, strict=True), {}
    arrays = [tensor.int().numpy() for tensor in inputs.values()]
    for count in counts:
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        data = torch2xla.export_generate(model, inputs, **settings).serialize()
        print(f"{count} tokens: a file of {len(data) / 1e6:.0f} MB")
        served = jax.jit(jax.export.deserialize(data).call)
        runs["exported", count] = partial(served, *arrays)
        runs["wrap", count] = partial(fast.generate, **inputs, **settings)
        expected = model.generate(**inputs, **settings)
        for name in ("exported", "wrap") * 2:
            np.testing.assert_array_equal(runs[name, count](), expected, name)
    return runs


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, nargs=2, default=(16, 48), metavar=("FEW", "MANY"))
    parser.add_argument("--layers", type=int, default=30, help="fewer, for a quick run")
    parser.add_argument("--int8", action="store_true", help="quantize the weights with torchao")
    settings = parser.parse_args(argv)

    model = hf.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, num_hidden_layers=settings.layers
    )
    if settings.int8:
        from torchao import quantization

        quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    inputs = hf.AutoTokenizer.from_pretrained(MODEL)([TEXT] * settings.batch, return_tensors="pt")
    few, many = settings.tokens
    runs = contenders(model, inputs, (few, many))

    times: dict[Any, list[float]] = {key: [] for key in runs}
    for turn in range(settings.rounds):
        for key in sorted(runs, reverse=turn % 2 == 1):
            start = time.perf_counter()
            np.asarray(runs[key]())
            times[key].append(1000 * (time.perf_counter() - start))

    token = {}
    for name in ("wrap", "exported"):
        pairs = zip(times[name, few], times[name, many], strict=True)
        each = [(long - short) / (many - few) for short, long in pairs]
        token[name] = statistics.median(each)
        print(
            f"{name:8} a token {token[name]:.1f} ms ({min(each):.1f} to {max(each):.1f}), "
            f"a call of {many} {statistics.median(times[name, many]):.0f} ms"
        )
    print(f"exported / wrap, a token: {token['exported'] / token['wrap']:.2f}")
    title = f"An exported {'int8 ' * settings.int8}token, over one through wrap (ms)"
    return {"cost": (title, token["exported"], token["wrap"])}


if __name__ == "__main__":
    main()
