"""Dynamo reads a repeated block once, and blocks that only look alike keep their own behaviour."""

import copy
import random

import pytest
import torch
import transformers
from torch import nn

import torch2xla
from tests.helpers import on_xla
from tests.startup.reading import assert_read_as_usual, copies, needs_copying
from tests.startup.test_blocks import Layer, llama, stack

pytestmark = needs_copying


class Shared:
    pass


SHARED = Shared()


class Model(nn.Module):
    def __init__(self, body, prepare=None, between=None):
        super().__init__()

        class Block(nn.Module):
            def __init__(self, index):
                super().__init__()
                self.fc, self.index, self.scale = nn.Linear(4, 4), index, 0.5

            forward = body

        self.first = nn.Linear(4, 4)
        self.blocks, self.between = nn.ModuleList(map(Block, range(4))), between
        if prepare:
            prepare(self)

    def forward(self, x):
        x = self.first(x)
        for i, block in enumerate(self.blocks):
            if self.between:
                x = self.between(self, i, x)
            x = block(x)
        return x


def plain(self, x):
    return self.fc(x).tanh() * self.scale


def each(**values):
    """Sets attributes of each block to what a function of the model and its index gives."""

    def prepare(model):
        for i, block in enumerate(model.blocks):
            for name, make in values.items():
                vars(block)[name] = make(model, i)

    return prepare


def third(change):
    return lambda model: change(model.blocks[2])


def counting(self, x):
    SHARED.gain += 1
    return self.fc(x) * SHARED.gain


def logging_its_result(self, x):
    SHARED.log.append(y := self.fc(x))
    return y + len(SHARED.log)


def restoring(self, x):
    before, SHARED.gain = SHARED.gain, 3.0
    y = self.fc(x) * SHARED.gain
    SHARED.gain = before
    return y


def unsqueezing(self, x):
    return self.fc(x.unsqueeze_(0))[0].clone()


def without_gradient(self, x):
    with torch.no_grad():
        y = self.fc(x)
    return y + self.fc(x)


def marking(self, x):
    y = self.fc(x) * getattr(x, "mark", 1)
    y.mark = 2
    return y


def set_gain(model, i, x):
    SHARED.gain = 1.0 + i
    return x


def set_scale(model, i, x):
    if i == 0:
        model.blocks[2].scale = 3.0
    return x


def hold_first(model, i, x):
    if i == 0:
        SHARED.held = x
    return x


def hold_weight(model, i, x):
    if i == 0:
        SHARED.held = model.blocks[0].fc.bias
    return x


def grow_list(model, i, x):
    if i == 0:
        SHARED.held = []
    SHARED.held.append(i)
    return x


def share(model):
    SHARED.model = model


def tie(model):
    for i, block in enumerate(model.blocks):
        block.other = nn.Linear(4, 4) if i >= 2 else block.fc


# A block's forward, what is done to the model first, what runs before each block, and the copies.
CASES = {
    "plain": (plain, None, None, 3),
    "its index": (lambda self, x: self.fc(x) * (self.index + 1), None, None, 0),
    "its index as a flag": (lambda s, x: s.fc(x) if s.index < 3 else -s.fc(x), None, None, 0),
    "its __dict__": (lambda self, x: self.fc(x) * vars(self)["index"], None, None, 0),
    "all its __dict__": (
        lambda self, x: self.fc(x) * sum(v for v in vars(self).values() if type(v) is int),
        *(None, None, 0),
    ),
    "its index as text": (lambda s, x: s.fc(x) * len(f"{s.index * 4}"), None, None, 0),
    "a flag": (plain, third(lambda block: setattr(block, "scale", 2.0)), None, 2),
    "an equal of another type": (
        lambda s, x: s.fc(x) * (2 if s.n is True else 3),
        *(each(n=lambda m, i: 1 if i == 2 else True), None, 2),
    ),
    "a signed zero": (
        lambda s, x: torch.copysign(s.fc(x), torch.full_like(x, s.n)),
        *(each(n=lambda m, i: -0.0 if i == 3 else 0.0), None, 2),
    ),
    "a hook": (plain, third(lambda b: b.fc.register_forward_hook(lambda m, x, y: -y)), None, 2),
    "an adapter": (
        plain,
        third(lambda b: setattr(b, "fc", nn.Sequential(b.fc, nn.ReLU()))),
        None,
        2,
    ),
    "a forward of its own": (plain, third(lambda b: setattr(b, "forward", torch.sin)), None, 2),
    "a frozen weight": (plain, third(lambda b: b.fc.weight.requires_grad_(False)), None, 2),
    "a closure": (lambda s, x: s.f(s.fc(x)), each(f=lambda m, i: lambda x: x + i), None, 0),
    "a default": (lambda s, x: s.f(s.fc(x)), each(f=lambda m, i: lambda x, k=i: x + k), None, 0),
    "a function": (
        lambda s, x: s.f(s.fc(x)),
        *(each(f=lambda m, i: torch.sin if i == 2 else torch.cos), None, 2),
    ),
    "tied parts": (lambda s, x: s.fc(x) + s.other(x), tie, None, 2),
    "a shared part": (
        lambda s, x: s.fc(x) + s.last.fc(x),
        *(each(last=lambda m, i: m.blocks[3]), None, 2),
    ),
    "the first block": (
        lambda s, x: s.fc(x) + s.first[0].fc.bias,
        *(each(first=lambda m, i: [m.blocks[0]]), None, 2),
    ),
    "its parent": (
        lambda s, x: s.fc(x) + s.owner.blocks[0].fc.bias,
        *(each(owner=lambda m, i: m), None, 0),
    ),
    "its place": (lambda s, x: s.fc(x) * (1 + (s is SHARED.model.blocks[-1])), share, None, 0),
    "a counter": (counting, None, None, 0),
    "a log": (logging_its_result, None, None, 0),
    "a setting put back": (restoring, None, None, 3),
    "a changing global": (lambda s, x: s.fc(x) * SHARED.gain, None, set_gain, 0),
    "an attribute set meanwhile": (plain, None, set_scale, 2),
    "a stored argument": (lambda s, x: s.fc(x) + SHARED.held, None, hold_first, 2),
    "a stored weight": (lambda s, x: s.fc(x) + SHARED.held, None, hold_weight, 2),
    "a growing list": (lambda s, x: s.fc(x) * len(SHARED.held), None, grow_list, 0),
    "a view of its input": (lambda s, x: x.t() if s.fc.bias is not None else x, None, None, 0),
    "a write to its input": (lambda s, x: s.fc(x.mul_(2)), None, None, 3),
    "a reshaped input": (unsqueezing, None, None, 0),
    "no_grad inside": (without_gradient, None, None, 3),
    "a tensor's attribute": (marking, None, None, 0),
    "Python's random": (lambda s, x: s.fc(x) * random.random(), None, None, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_the_graph_and_guards_are_dynamos_own(name):
    *recipe, count = CASES[name]

    def fresh():
        SHARED.gain, SHARED.held, SHARED.log = 1.0, None, []
        torch.manual_seed(0)
        return Model(*recipe)

    copied = assert_read_as_usual(fresh, torch.randn(4, 4), is_maker=True)
    assert copied["Block"] == count


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "scale", 2.0),
        lambda block: block.down.register_forward_hook(lambda module, x, y: -y),
        *(
            pytest.param(change, marks=pytest.mark.slow)
            for change in (
                lambda block: setattr(block, "up", nn.Sequential(block.up, nn.ReLU())),
                lambda block: setattr(block.up, "bias", None),
                lambda block: setattr(block, "forward", torch.cos),
            )
        ),
        lambda block: setattr(block.up, "weight", nn.Parameter(torch.randn(12, 8))),
    ],
)
@torch.no_grad()
def test_a_later_change_to_a_copied_block_is_seen(change):
    model, x = stack(count=5), torch.randn(2, 8)
    fast = torch2xla.wrap(model)
    with copies() as copied, on_xla():
        before = fast(x)
    assert copied == {"Layer": 3}  # the first reads an input of the graph, and the second is kept
    change(model[3])
    with on_xla():
        after = fast(x)
    torch.testing.assert_close(after, model(x))
    assert not torch.allclose(after, before)


def test_blocks_of_several_kinds_and_depths_are_copied():
    class Other(Layer):
        def forward(self, x):
            return self.down(self.up(x).relu())

    stages = (nn.Sequential(Layer(), Other(), Layer(), Other()) for _ in range(3))
    model = nn.Sequential(nn.Linear(8, 8), *stages)
    x = torch.randn(2, 8)
    torch._dynamo.mark_dynamic(x, 0)
    assert assert_read_as_usual(model, x) == {"Layer": 1, "Other": 1, "Sequential": 2}
    # A float attribute is then an input of the graph.
    assert assert_read_as_usual(model, x, dynamic=True).keys() == {"Other"}


@torch.no_grad()
def test_each_layer_writes_its_own_part_of_the_cache():
    model, ids = llama(4).eval(), torch.randint(50, (1, 5))
    layers = model.model.layers
    layers[1].self_attn.layer_idx, layers[3].self_attn.layer_idx = 3, 1
    settings = {"max_new_tokens": 4, "return_dict_in_generate": True}
    with copies() as copied, on_xla():
        got = torch2xla.wrap(model).generate(ids, **settings)
    assert copied == {"LlamaDecoderLayer": 6}  # for the prompt, and for the later tokens
    expected = model.generate(ids, **settings)
    assert torch.equal(got.sequences, expected.sequences)
    for ours, eager in zip(_cache(got).layers, _cache(expected).layers, strict=True):
        torch.testing.assert_close((ours.keys, ours.values), (eager.keys, eager.values))


def _cache(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


@torch.no_grad()
def test_a_layer_that_also_computes_with_its_index_is_read():
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=3, vocab_size=9, use_cache=True)
    ids = torch.randint(9, (1, 5))
    assert assert_read_as_usual(transformers.GPT2Model(config).eval(), ids)["GPT2Block"] == 2

    class Scaled(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.fc, self.index = nn.Linear(4, 4), index

        def forward(self, x, cache):
            keys, _ = cache.update(self.fc(x), self.fc(x), self.index)
            return keys * self.index

    assert not assert_read_as_usual(Cached(Scaled), torch.randn(1, 1, 2, 4))


class Cached(nn.Module):
    def __init__(self, kind, filled=None):
        super().__init__()
        self.layers, self.filled = nn.ModuleList(map(kind, range(4))), filled

    def forward(self, x):
        x, cache = x.cos(), transformers.DynamicCache()
        for index in range(4 if self.filled is not None else 0):
            rows = x.repeat(1, 1, 1 + (index == self.filled), 1)
            cache.update(rows, rows, index)
        for layer in self.layers:
            x = layer(x, cache)
        return x


class Attending(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.fc, self.index = nn.Linear(4, 4), index

    def forward(self, x, cache):
        keys, _ = cache.update(self.fc(x), self.fc(x), self.index)
        return x + keys.sum(2, keepdim=True) / keys.shape[2]


@torch.no_grad()
def test_a_layer_with_a_longer_cache_or_that_reads_it_is_not_a_copy():
    class Reading(Attending):
        def forward(self, x, cache):
            return super().forward(x, cache) * len(cache.layers)

    x = torch.randn(1, 1, 2, 4)
    assert assert_read_as_usual(Cached(Attending), x) == {"Attending": 3}
    assert not assert_read_as_usual(Cached(Reading), x)
    assert_read_as_usual(Cached(Attending, filled=2), x)


@pytest.mark.slow
def test_a_training_step_matches_eager():
    model, ids = llama(4), torch.randint(50, (2, 6))
    twin = copy.deepcopy(model)

    def loss(model, ids):
        return model(ids, labels=ids).loss

    step = torch2xla.train_step(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), loss)
    with copies() as copied, on_xla():
        step(ids)
    assert copied == {"LlamaDecoderLayer": 3}
    loss(twin, ids).backward()
    torch.optim.SGD(twin.parameters(), 0.1, 0.9).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_torchs_own_layers_are_copied():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    model = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoder(layer, 3))
    assert assert_read_as_usual(model, torch.randn(2, 5, 8)) == {"TransformerEncoderLayer": 2}
