"""Calls a JAX function from a torch model, with gradients, inside one XLA program."""

import jax
import torch

import torch2xla


@torch2xla.from_jax
def moving_average(x, decay):
    """A recurrence over time, which torch.compile would unroll."""

    def step(state, row):
        state = decay * state + (1 - decay) * row
        return state, state

    return jax.lax.scan(step, x[0], x)[1]


class Smoother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.decay = torch.nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return moving_average(self.linear(x), self.decay.sigmoid())


model, x = Smoother(), torch.randn(1000, 4)
compiled = torch.compile(model, backend="xla_jax", fullgraph=True)

before = torch2xla.stats().xla_calls
out = compiled(x)
print("XLA calls in the forward pass:", torch2xla.stats().xla_calls - before)

torch.testing.assert_close(out, model(x))
out.square().mean().backward()
print("gradient of decay:", model.decay.grad)
