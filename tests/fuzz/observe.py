"""Everything that one call of a program leaves behind."""

from dataclasses import dataclass

import torch


@dataclass
class Observation:
    # Outputs, inputs after the call, and gradients, by name.
    values: dict[str, torch.Tensor]
    # What must be equal to eager's, by name: dtypes, shapes, strides and shared memory.
    facts: dict[str, object]


def observe(function, arguments, order=1):
    outputs = function(*arguments)
    tensors = {f"input {i}": t for i, t in enumerate(arguments)}
    tensors |= {f"output {i}": t for i, t in enumerate(outputs)}
    facts, owners = {}, {}
    for name, t in tensors.items():
        # The stride of a dimension of length 1 addresses nothing.
        facts[f"strides of {name}"] = [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1]
        facts[f"memory of {name}"] = owners.setdefault(t.untyped_storage().data_ptr(), name)
        facts[f"requires_grad of {name}"] = t.requires_grad
    values = tensors | _gradients(arguments, outputs, order)
    for name, t in values.items():
        facts[f"type of {name}"] = (t.dtype, tuple(t.shape))
    return Observation({name: t.detach() for name, t in values.items()}, facts)


def _gradients(arguments, outputs, order):
    leaves = {i: t for i, t in enumerate(arguments) if t.requires_grad and t.is_leaf}
    generator, found = torch.Generator().manual_seed(0), {}
    for n, name in enumerate(("gradient", "second gradient")[:order], 1):
        # Whether a gradient that is constant has a graph is left open. So each value draws a
        # tangent, and zeros stand for no gradient.
        drawn = [torch.randn(t.shape, generator=generator).to(t.dtype) for t in outputs]
        tracked = [t for t in outputs if t.requires_grad]
        tangents = [d for d, t in zip(drawn, outputs, strict=True) if t.requires_grad]
        outputs = [torch.zeros_like(t) for t in leaves.values()]
        if tracked:
            how = {"create_graph": n < order, "materialize_grads": True}
            outputs = torch.autograd.grad(tracked, [*leaves.values()], tangents, **how)
        found |= {f"{name} {i}": grad for i, grad in zip(leaves, outputs, strict=True)}
    return found
