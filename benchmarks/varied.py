"""Jobs whose input sizes change from call to call, with default options."""

from __future__ import annotations

import random
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf

from benchmarks.measure import TOLERANCES, TRAINING_TOLERANCE
from benchmarks.timing import settle, timed
from benchmarks.workloads import SMALL_GPT, WORKLOADS

Inputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Varied:
    make_model: Callable[[], torch.nn.Module]
    make_batch: Callable[[random.Random], Inputs]
    batches: int
    trains: bool = False


def _texts(sizes: random.Random) -> Inputs:
    ids = torch.randint(1000, 8000, (1, sizes.randint(8, 256)))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _labelled(sizes: random.Random) -> Inputs:
    ids = torch.randint(8000, (4, sizes.randint(16, 128)))
    return {"input_ids": ids, "labels": ids.clone()}


def _small_gpt() -> torch.nn.Module:
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL_GPT, use_cache=False))


VARIED = {
    "mixed-lengths": Varied(lambda: hf.BertModel(hf.BertConfig()), _texts, 200),
    "mixed-images": Varied(
        lambda: WORKLOADS["resnet50-1"].build()[0],
        lambda sizes: {"pixel_values": torch.randn(1, 3, *sizes.choices(range(160, 257), k=2))},
        60,
    ),
    "mixed-audio": Varied(
        lambda: hf.Wav2Vec2Model(hf.Wav2Vec2Config(num_hidden_layers=4)),
        lambda sizes: {"input_values": torch.randn(1, sizes.randint(8_000, 32_000))},
        60,
    ),
    "mixed-training": Varied(_small_gpt, _labelled, 40, trains=True),
}


def _runner(job: Varied, contender: str) -> Callable[[Inputs], torch.Tensor]:
    import torch2xla

    torch.manual_seed(0)
    model = compiled = job.make_model().train(job.trains)
    if contender == "inductor":
        compiled = torch.compile(model, dynamic=True)
    if not job.trains:
        compiled = torch2xla.wrap(model, cache_dir=False) if contender == "xla" else compiled
        return torch.no_grad()(lambda batch: compiled(**batch)[0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=contender != "xla")
    if contender == "xla":
        return torch2xla.train_step(model, optimizer, lambda m, b: m(**b).loss, cache_dir=False)

    def step(batch: Inputs) -> torch.Tensor:
        (loss := compiled(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure_varied(name: str, without: Container[str] = ()) -> dict[str, Any]:
    """Seconds for each of two passes. The contenders take turns at every batch."""
    import torch2xla

    job, sizes = VARIED[name], random.Random(0)
    runs = {c: _runner(job, c) for c in ("eager", "inductor", "xla") if c not in without}
    batches = [job.make_batch(sizes) for _ in range(job.batches)]
    tolerance = TRAINING_TOLERANCE if job.trains else TOLERANCES[torch.float32]
    passes = []
    for _ in range(2):
        before, seconds, order = torch2xla.stats(), dict.fromkeys(runs, 0.0), list(runs)
        for batch in batches:
            results: dict[str, torch.Tensor] = {}
            for c in order:
                settle()
                seconds[c] += timed(lambda: results.update({c: runs[c](batch)}))  # noqa: B023
            error = (results["xla"] - results["eager"]).abs().max() / results["eager"].abs().max()
            assert error <= tolerance, f"{name} differs from eager by {error:.1e}"
            order.append(order.pop(0))
        after = torch2xla.stats()
        assert after.xla_calls > before.xla_calls and not after.fallback_ops, after
        counts = {
            n: getattr(after, n) - getattr(before, n) for n in ("xla_compiles", "torch_calls")
        }
        passes.append({**seconds, **counts})
    return {"batches": job.batches, "passes": passes}
