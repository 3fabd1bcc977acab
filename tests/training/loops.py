"""An eager training loop to compare with, and small models to train."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import torch2xla
from tests.helpers import on_xla


def mlp():
    # The first weight is large enough to be updated in place, and the rest are copied back.
    return nn.Sequential(nn.Linear(32, 40), nn.Tanh(), nn.Linear(40, 3))


def batches(count, size=8):
    return [(torch.randn(size, 32), torch.randint(3, (size,))) for _ in range(count)]


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def tiny_llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1)
    heads = dict(num_attention_heads=8, num_key_value_heads=8)
    return LlamaForCausalLM(LlamaConfig(**{**sizes, **heads, **config}))


def language_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


class EagerStep:
    def __init__(self, model, optimizer, loss_fn, accumulate=1, max_grad_norm=None):
        self.model, self.optimizer, self.loss_fn = model, optimizer, loss_fn
        self.accumulate, self.max_grad_norm = accumulate, max_grad_norm
        self.calls, self.grad_norm = 0, None

    def __call__(self, *args, **kwargs):
        result = self.loss_fn(self.model, *args, **kwargs)
        ((result[0] if isinstance(result, tuple) else result) / self.accumulate).backward()
        self.calls += 1
        if self.calls % self.accumulate == 0:
            params = [p for group in self.optimizer.param_groups for p in group["params"]]
            self.grad_norm = nn.utils.clip_grad_norm_(params, self.max_grad_norm or float("inf"))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return result


class Twins:
    """One model trained by train_step, and its copy by an eager loop."""

    def __init__(self, model, make_optimizer, loss_fn=classify, options=None, **settings):
        self.models = [model, copy.deepcopy(model)]
        self.optimizers = [make_optimizer(m) for m in self.models]
        options = {"strict": True, "cache_dir": False, **(options or {})}
        self.step = torch2xla.train_step(model, self.optimizers[0], loss_fn, **settings, **options)
        self.eager = EagerStep(self.models[1], self.optimizers[1], loss_fn, **settings)
        self.tolerances = {"rtol": 1e-4, "atol": 1e-5}

    def run(self, data, after_each=()):
        with on_xla() as grown:
            for batch in data:
                self.close(self.step(*batch), self.eager(*batch))
                self.close(self.step.grad_norm, self.eager.grad_norm)
                for action in after_each:
                    action()
        self.assert_same_state()
        return grown

    def assert_same_state(self):
        self.close(*(model.state_dict() for model in self.models))
        ours, theirs = (optimizer.state_dict() for optimizer in self.optimizers)
        self.close(ours["state"], theirs["state"])
        assert ours["param_groups"] == theirs["param_groups"]

    def close(self, actual, expected):
        torch.testing.assert_close(actual, expected, **self.tolerances)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


def assert_unchanged(model, optimizer, before):
    torch.testing.assert_close(snapshot(model, optimizer), before, rtol=0, atol=0)
