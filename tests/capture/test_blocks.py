"""A block that repeats is traced to aten ops once, and the result is that of an ordinary trace."""

import copy
import itertools
import logging
from collections import Counter

import pytest
import torch
import transformers
from torch import nn

import torch2xla
from tests.helpers import assert_matches_eager, compile_strict, on_xla
from torch2xla.capture import stamping
from torch2xla.capture.aot import to_aten
from torch2xla.graph.facts import facts
from torch2xla.options import Options


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(8, 12), nn.Linear(12, 8), 0.5

    def forward(self, x):
        return (x + self.down(self.up(x).tanh()) * self.scale).sin()


def stack(kind=Layer, count=4):
    torch.manual_seed(0)
    return nn.Sequential(*(kind() for _ in range(count)))


@pytest.fixture
def work(monkeypatch, caplog):
    """Gives the number of templates, the blocks that they served, and any notes on giving up."""
    stamps, make = [], stamping.Stamp
    monkeypatch.setattr(stamping, "Stamp", lambda *args: stamps.append(make(*args)) or stamps[-1])
    caplog.set_level(logging.INFO, stamping.__name__)

    def summary():
        notes = [r.getMessage() for r in caplog.records if r.name == stamping.__name__]
        return len({s.template for s in stamps}), len({s.block for s in stamps}), notes

    return summary


def llama(layers=3):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 50}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=layers, eos_token_id=None, **sizes)
    )


def test_the_graphs_are_those_of_an_ordinary_trace(work, monkeypatch):
    def traced_ops():
        found = Counter()

        def build(outline):
            for node in outline.graph.nodes:
                origin, spec = facts(node).origin, facts(node).spec
                if node.op == "call_function" and origin.op.split(".")[1] in ("addmm", "mm", "sin"):
                    found[origin.op, origin.module_path, str(spec)] += 1

        def backend(module, examples):
            to_aten(module, examples, build, Options(cache_dir=False))
            return module

        torch.compiler.reset()
        torch.compile(stack(), backend=backend)(torch.randn(3, 8, requires_grad=True))
        return found

    stamped = traced_ops()
    assert work() == (1, 4, [])
    monkeypatch.setattr(stamping, "repeated_blocks", lambda graph: [])
    assert stamped == traced_ops()
    assert len({path for _, path, _ in stamped}) == 12


def test_blocks_that_only_look_alike_keep_their_behaviour(work):
    model = stack(count=8)
    model[1].scale = 2.0
    model[3].up.register_forward_hook(lambda module, args, out: out.flip(-1))
    model[4].down = nn.Sequential(model[4].down, nn.Linear(8, 8))
    model[6].up.weight.requires_grad_(False)
    twin, x = copy.deepcopy(model), torch.randn(5, 8, requires_grad=True)
    with on_xla():
        compile_strict(model)(x).square().sum().backward()
    twin(x).square().sum().backward()
    grads = ([p.grad for p in m.parameters()] for m in (model, twin))
    torch.testing.assert_close(*grads)
    assert work() == (1, 4, [])


def test_one_layer_called_again_and_again_sums_its_gradients(work):
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Layer()

        def forward(self, x):
            for _ in range(4):
                x = self.layer(x).flip(0)
            return x

    assert_matches_eager(Looping(), torch.randn(3, 8), grad=True)
    assert work()[1] >= 3


def test_changing_sizes_share_a_program(work):
    model = stack()
    fast = torch2xla.wrap(model, cache_dir=False)
    with on_xla() as grown:
        for length in (13, 11):
            x = torch.randn(length, 8, requires_grad=True)
            torch._dynamo.mark_dynamic(x, 0)
            grads = (torch.autograd.grad(m(x).t().cumsum(0).sum(), x) for m in (fast, model))
            torch.testing.assert_close(*grads)
    assert grown.xla_compiles == 2
    assert work()[1] >= 4 and not work()[2]


def test_each_block_updates_its_own_statistics_and_draws_its_own_mask(work):
    class Normed(Layer):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(8)

        def forward(self, x):
            return self.norm(super().forward(x)).relu_()

    model, x = stack(Normed), torch.randn(6, 8, requires_grad=True)
    twin = copy.deepcopy(model)
    with on_xla():
        actual = compile_strict(model)(x)
    torch.testing.assert_close((actual, model.state_dict()), (twin(x), twin.state_dict()))
    assert work() == (1, 4, [])

    class Dropping(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x.abs().neg().neg().abs().abs(), 0.5)

    with on_xla():
        kept = compile_strict(stack(Dropping))(torch.ones(8000)) != 0
    assert kept.float().mean().item() == pytest.approx(1 / 16, abs=0.015)
    assert work() == (2, 8, [])


def test_a_result_that_the_loss_ignores_leaves_no_nan_in_the_gradients(work):
    class Reporting(Layer):
        def forward(self, x):
            return super().forward(x), (self.up(x) * 0).sqrt().sum()

    def loss_fn(model, x):
        notes = []
        for layer in model:
            x, note = layer(x)
            notes.append(note)
        return x.sum(), notes

    model, x = stack(Reporting), torch.randn(3, 8)
    twin = copy.deepcopy(model)
    with on_xla():
        torch2xla.train_step(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)(x)
    loss_fn(twin, x)[0].backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert "lacks a tangent" in work()[2][0]


def test_a_block_under_autocast_or_no_grad_has_a_template_of_its_own(work):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = stack(count=9)

        def forward(self, x):
            a, b, c = x, x, x
            for i in range(3):
                a = self.layers[i](a)
                with torch.no_grad():
                    b = self.layers[3 + i](b)
                with torch.autocast("cpu", torch.bfloat16):
                    c = self.layers[6 + i](c)
            return a, b, c

    assert_matches_eager(
        Mixed(), torch.randn(3, 8, requires_grad=True), grad=True, atol=0.03, rtol=0.03
    )
    assert work()[1] >= 6 and work()[0] >= 3


def test_a_block_that_returns_its_input_or_reads_a_slice_is_traced_in_place(work):
    class InPlace(Layer):
        def forward(self, x):
            return x.add_(super().forward(x))

    model, sliced = stack(InPlace), stack()

    def run(x):
        same = model(x)
        return same.mul_(2), [layer(x[i + 1 :][:2]) for i, layer in enumerate(sliced)]

    with torch.no_grad():
        assert_matches_eager(run, torch.randn(8, 8))
    assert work()[1] == 0


@pytest.mark.slow
def test_generate_gives_each_layer_its_own_part_of_the_cache(work):
    model, ids = llama().eval(), torch.randint(50, (2, 5))
    settings = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    with on_xla():
        actual = torch2xla.wrap(model, cache_dir=False).generate(ids, **settings)
    assert torch.equal(actual, model.generate(ids, **settings))
    templates, blocks, notes = work()
    assert blocks == 3 * templates > 0 and not notes


def test_train_step_follows_eager(work):
    def loss_fn(model, ids):
        return model(ids, labels=ids).loss

    model, twin, ids = llama(), llama(), torch.randint(50, (2, 5))
    step = torch2xla.train_step(
        model, torch.optim.SGD(model.parameters(), 0.5), loss_fn, cache_dir=False
    )
    with on_xla():
        step(ids)
    loss_fn(twin, ids).backward()
    torch.optim.SGD(twin.parameters(), 0.5).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert work() == (1, 3, [])


@pytest.mark.parametrize("returns_view", [False, True], ids=["direct", "with AOT's wrappers"])
def test_frozen_weights_that_the_trace_does_not_see_reach_the_backward(work, returns_view):
    model = stack()
    for layer in model:
        layer.up.requires_grad_(False)

    def run(x):
        return model(x), x.t() if returns_view else x.cos()

    x = torch.randn(2, 8, requires_grad=True)
    wanted = [x, *(layer.down.weight for layer in model)]
    with on_xla():
        got = torch.autograd.grad(compile_strict(run)(x)[0].sum(), wanted)
    torch.testing.assert_close(got, torch.autograd.grad(run(x)[0].sum(), wanted))
    assert work() == (1, 4, [])


@torch.no_grad()
def test_a_block_may_write_to_its_own_parameter(work):
    class Decaying(Layer):
        def forward(self, x):
            self.up.bias.mul_(0.5)
            return super().forward(x)

    model, x = stack(Decaying).requires_grad_(False), torch.randn(2, 8)
    twin = copy.deepcopy(model)
    with on_xla():
        torch.testing.assert_close(compile_strict(model)(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert work() == (1, 4, [])


class Taking(Layer):
    def forward(self, x, items):
        return super().forward(x) + next(items)


@pytest.mark.parametrize(
    "make",
    [lambda: (float(k) for k in range(4)), lambda: itertools.cycle([1, 2, 5])],
    ids=["generator", "cycle"],
)
def test_each_block_takes_its_own_item_of_a_shared_iterator(make):
    def model(x):
        x, items = x * 1, make()
        for block in blocks:
            x = block(x, items)
        return x

    blocks, x = stack(Taking), torch.randn(2, 8)
    with torch.no_grad(), on_xla():
        torch.testing.assert_close(torch2xla.wrap(model)(x), model(x))
