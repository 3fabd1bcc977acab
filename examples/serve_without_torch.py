"""Exports a model to one file, and serves that file with JAX alone.

python examples/serve_without_torch.py export model.bin
python examples/serve_without_torch.py serve model.bin
"""

import sys
from pathlib import Path


def export(path):
    import torch

    import torch2xla

    model = torch.nn.Sequential(torch.nn.Embedding(100, 16), torch.nn.Linear(16, 3)).eval()
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    example = torch.randint(100, (2, 8))
    exported = torch2xla.export(
        model, (example,), dynamic_shapes=(sizes,), platforms=["cpu", "cuda", "tpu"]
    )
    path.write_bytes(exported.serialize())


def serve(path):
    import jax
    import numpy as np

    # Under jit, each shape compiles once.
    model = jax.jit(jax.export.deserialize(bytearray(path.read_bytes())).call)
    for shape in [(1, 5), (4, 30)]:
        print(shape, "->", model(np.ones(shape, np.int32)).shape)
    print("torch imported:", "torch" in sys.modules)


if __name__ == "__main__":
    {"export": export, "serve": serve}[sys.argv[1]](Path(sys.argv[2]))
