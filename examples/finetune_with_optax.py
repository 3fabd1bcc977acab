"""Fine-tunes a Hugging Face classifier with Optax, then loads the result back into it.

    python examples/finetune_with_optax.py [MODEL]

With no model name it builds a tiny BERT, and needs no network.
"""

import sys

import jax
import numpy as np
import optax
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

import torch2xla

torch.manual_seed(0)
if len(sys.argv) > 1:
    model, rate = AutoModelForSequenceClassification.from_pretrained(sys.argv[1]), 5e-5
else:
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    config = BertConfig(vocab_size=200, **sizes)
    model, rate = AutoModelForSequenceClassification.from_config(config), 5e-3

# The task: is the second token's id odd?
ids = torch.randint(110, 120, (32, 8))
labels = ids[:, 1] % 2

fn, params, buffers = torch2xla.to_jax(model.train(), (ids,), {"labels": labels})
optimizer = optax.adamw(rate)


@jax.jit
def step(params, state, ids, labels, key):
    def loss(params):
        out, _ = fn(params, buffers, ids, labels=labels, rng_key=key)
        return out["loss"]

    value, grads = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


state = optimizer.init(params)
for i, key in enumerate(jax.random.split(jax.random.key(0), 60)):
    params, state, loss = step(params, state, ids.numpy(), labels.numpy(), key)
    if i % 10 == 0:
        print(f"step {i}: loss {loss:.3f}")

with torch.no_grad():
    for name, parameter in model.named_parameters():
        parameter.copy_(torch.from_numpy(np.array(params[name])))
    accuracy = (model.eval()(ids).logits.argmax(-1) == labels).float().mean()
print(f"accuracy in PyTorch: {accuracy:.2f}")
