"""Compiles an 8B Llama's training step for eight devices, and prints what each one would hold.

    python -m benchmarks.memory_plan fsdp

Nothing runs and no weight is filled in, so a few GB of host memory are enough.
"""

from __future__ import annotations

import argparse
from typing import Any
from unittest import mock

import jax
import torch
import transformers as hf
from jax.sharding import PartitionSpec as P

import torch2xla
from torch2xla.runtime import building
from torch2xla.runtime.executable import device_bytes

LLAMA_8B = dict(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    use_cache=False,
)
TENSOR_PARALLEL = {
    "[qkv]_proj|gate_proj|up_proj|embed_tokens|lm_head": P("devices", None),
    "o_proj|down_proj": P(None, "devices"),
}
PLANS = {"data": "data", "fsdp": "fsdp", "tensor": TENSOR_PARALLEL}


class Compiled(BaseException):
    """Carries the program out, before it can run."""


def stop(executable: Any, *_: Any) -> None:
    raise Compiled(executable.compiled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", choices=PLANS)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)

    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA_8B, num_hidden_layers=args.layers))
    model = model.to(torch.bfloat16).to_empty(device="cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    for param in model.parameters():
        moments = {name: torch.empty_like(param) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[param] = {"step": torch.tensor(1.0), **moments}
    step = torch2xla.train_step(
        model,
        optimizer,
        lambda model, ids: model(input_ids=ids, labels=ids).loss,
        mesh=jax.make_mesh((8,), ("devices",)),
        shardings=PLANS[args.plan],
        strict=True,
        cache_dir=False,
    )
    print(f"{sum(p.numel() for p in model.parameters()) / 1e9:.2f}B parameters, {args}")
    try:
        with mock.patch.object(building, "Program", stop):
            step(torch.zeros(args.batch, args.tokens, dtype=torch.long))
    except Compiled as done:
        for name, size in device_bytes(done.args[0]).items():
            print(f"{name}: {size / 2**30:.2f} GiB on each device")


if __name__ == "__main__":
    main()
