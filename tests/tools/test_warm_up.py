"""After warm_up, no size between those already seen waits for a compile."""

import copy

import jax
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import counted, on_xla
from tests.module.tiny_models import prompts, tiny, transformers
from torch2xla.compiler.passes.padding import cost
from torch2xla.runtime.sizes import ladder


def centred(x):
    return x - x.mean(0)


@pytest.fixture
def cheap_compiles(monkeypatch):
    """So that any waste would bring a finer program."""
    monkeypatch.setattr(cost, "COMPILE_WORK_PER_OP", 0)
    monkeypatch.setattr(cost, "COMPILE_WORK", 0)


@pytest.mark.parametrize(
    ("seen", "given", "added"),
    [((9, 60), None, 5), ((60, 9), None, 6), ((9, 60), [4, 10, 30, 70, 200], 2)],
)
def test_the_buckets_in_between(seen, given, added, cheap_compiles):
    fast = torch2xla.wrap(centred, buckets=given)
    for size in seen:
        fast(torch.randn(size, 3))
    with counted() as grown:
        torch2xla.warm_up(fast)
        torch2xla.warm_up(fast)
    assert (grown.xla_compiles, grown.xla_calls, grown.torch_calls) == (added, 0, 0)
    with on_xla() as grown:
        for size in [*range(9, 61), *[33] * ladder.RECENT_CALLS]:
            assert_close(fast(x := torch.randn(size, 3)), centred(x))
    assert grown.xla_compiles == 0
    with on_xla() as grown:
        fast(torch.randn(150, 3))
    assert grown.xla_compiles == 1


@pytest.mark.parametrize(("entry", "is_sharded"), [("wrap", False), ("train_step", True)])
def test_training_state_is_untouched(entry, is_sharded):
    theirs = copy.deepcopy(ours := nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    options = {"mesh": jax.make_mesh((2,), ("data",))} if is_sharded else {}

    def loop(model, forward):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            forward(x).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    if entry == "wrap":
        step = loop(ours, fast := torch2xla.wrap(ours, **options))
    else:
        optimizer = torch.optim.SGD(ours.parameters(), 0.1)
        fast = torch2xla.train_step(ours, optimizer, lambda m, x: m(x).sin().mean(), **options)
        step = fast
    eager = loop(theirs, theirs)
    for index, rows in enumerate((24, 12, 13, 20, 24)):
        if index == 2:
            state = torch.get_rng_state()
            torch2xla.warm_up(fast)
            assert torch.equal(state, torch.get_rng_state())
        eager(x := torch.randn(rows, 3))
        with on_xla() as grown:
            step(x)
        assert index < 2 or not grown.xla_compiles
    assert_close(ours.state_dict(), theirs.state_dict())


def test_several_sizes_at_once():
    fast = torch2xla.wrap(centred)
    fast(torch.randn(2, 30)), fast(torch.randn(4, 17))
    torch2xla.warm_up(fast)
    with on_xla() as grown:
        for shape in [(2, 17), (4, 30), (3, 25)]:
            assert_close(fast(x := torch.randn(shape)), centred(x))
    assert grown.xla_compiles == 0


@pytest.mark.parametrize(
    ("kind", "lengths", "settings"),
    [
        ("gpt2", (5, 20, 12), {"do_sample": True}),
        pytest.param("llama", (5, 140, 50), {}, marks=pytest.mark.slow),
        pytest.param("llama", (5, 40, 20), {"num_beams": 2}, marks=pytest.mark.slow),
        pytest.param("t5", (5, 150, 100), {"min_new_tokens": 4}, marks=pytest.mark.slow),
    ],
)
def test_generate(kind, lengths, settings):
    model, settings = tiny(kind), {**settings, "max_new_tokens": 6}
    fast, (*seen, unseen) = torch2xla.wrap(model), lengths
    with torch.inference_mode():
        for length in seen:
            fast.generate(**prompts(length), **settings)
    state = torch.get_rng_state()
    torch2xla.warm_up(fast)
    with on_xla() as grown, torch.inference_mode():
        actual = fast.generate(**prompts(unseen), **settings)
    assert grown.xla_compiles == grown.cache_hits == 0
    torch.set_rng_state(state)
    assert_close(actual, model.generate(**prompts(unseen), **settings))


@pytest.mark.slow
def test_the_later_turns_of_a_chat():
    def chat(model, turns):
        cache = transformers.DynamicCache(config=model.config)
        ids = torch.empty(1, 0, dtype=torch.long)
        for length in turns:
            ids = torch.cat([ids, prompts(length)["input_ids"]], dim=1)
            mask = torch.ones_like(ids)
            ids = model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=4)
        return ids

    fast = torch2xla.wrap(model := tiny("llama"))
    chat(fast, (5, 4, 150))
    torch2xla.warm_up(fast)
    with on_xla() as grown:
        assert_close(chat(fast, (5, 40, 100)), chat(model, (5, 40, 100)))
    assert grown.xla_compiles == grown.cache_hits == 0


def test_anything_else_is_an_error():
    with pytest.raises(torch2xla.Error, match="got a Linear"):
        torch2xla.warm_up(nn.Linear(2, 2))
