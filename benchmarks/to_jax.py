"""Times a jitted to_jax BERT-base, 1 x 128 tokens, against the backend, in alternating calls.

python -m benchmarks.to_jax
"""

from __future__ import annotations

import argparse
import statistics
import time

import jax
import numpy as np
import torch
import transformers as hf

import torch2xla


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--layers", type=int, default=12)
    settings = parser.parse_args()

    torch.manual_seed(0)
    model = hf.BertModel(hf.BertConfig(num_hidden_layers=settings.layers)).eval()
    ids = torch.randint(model.config.vocab_size, (1, 128))
    compiled = torch.compile(model, backend="xla_jax", fullgraph=True, options={"strict": True})
    fn, params, buffers = torch2xla.to_jax(model, (ids,))
    jitted, array = jax.jit(fn), jax.numpy.asarray(ids.numpy())
    runs = {
        "backend": lambda: compiled(ids),
        "to_jax": lambda: jax.block_until_ready(jitted(params, buffers, array))[0],
    }

    times: dict[str, list[float]] = {name: [] for name in runs}
    with torch.no_grad():
        expected = model(ids).last_hidden_state
        for run in runs.values():
            for _ in range(3):
                np.testing.assert_allclose(run()["last_hidden_state"], expected, atol=1e-4)
        for turn in range(settings.rounds):
            for name in sorted(runs, reverse=turn % 2 == 1):
                start = time.perf_counter()
                runs[name]()
                times[name].append(1000 * (time.perf_counter() - start))

    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, values in times.items():
        print(f"{name:8} median {medians[name]:.1f} ms ({min(values):.1f} to {max(values):.1f})")
    print(f"to_jax / backend: {medians['to_jax'] / medians['backend']:.2f}")


if __name__ == "__main__":
    main()
