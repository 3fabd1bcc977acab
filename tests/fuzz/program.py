"""A generated program, and the inputs that it takes."""

from dataclasses import dataclass

import torch

_SCRIPT = """\
import torch

from tests.fuzz.check import check
from tests.fuzz.program import Input


{source}

INPUTS = [
{inputs}]
print(check(program, INPUTS, order={order}))
"""


@dataclass
class Input:
    # One for each call. Dimensions that differ between calls are marked dynamic.
    shapes: list[tuple[int, ...]]
    requires_grad: bool = False
    # Whether its first and last dimensions are swapped in memory.
    transposed: bool = False
    # Makes it a tensor of indices, below this limit in each call.
    below: list[int] | None = None

    def make(self, call, generator, dtype):
        shape = list(self.shapes[call])
        if self.below:
            return torch.randint(self.below[call], shape, generator=generator)
        t = torch.randn(shape, generator=generator).to(dtype)
        if self.transposed:
            t = t.transpose(0, -1).contiguous().transpose(0, -1)
        return t.requires_grad_(self.requires_grad)

    def dynamic_dims(self):
        return [d for d, sizes in enumerate(zip(*self.shapes, strict=True)) if len(set(sizes)) > 1]


def make_arguments(inputs, call, dtype=torch.float32):
    generator = torch.Generator().manual_seed(call)
    return [given.make(call, generator, dtype) for given in inputs]


@dataclass
class Program:
    source: str
    inputs: list[Input]
    # The highest derivative that is compared.
    order: int = 1

    def function(self):
        namespace = {"torch": torch, "__name__": "generated"}
        exec(self.source, namespace)
        return namespace["program"]

    def script(self):
        inputs = "".join(f"    {given!r},\n" for given in self.inputs)
        return _SCRIPT.format(source=self.source, inputs=inputs, order=self.order)
