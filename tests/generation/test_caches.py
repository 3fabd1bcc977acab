"""A key-value cache goes into to_jax, to_flax and export, in the form in which it comes out."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from transformers import DynamicCache, EncoderDecoderCache, StaticCache

import torch2xla
from tests.interop.common import array, assert_close
from tests.module.tiny_models import VOCABULARY, tiny
from torch2xla._compat._transformers import CACHE

slow = partial(pytest.param, marks=pytest.mark.slow)


def text(length=9):
    return torch.randint(3, VOCABULARY, (2, length))


def assert_continues(step, cache, model, ids, start):
    """Token by token, `step` gives the logits that eager gives for the whole text."""
    expected = model(ids).logits
    for i in range(start, ids.shape[1]):
        out = step(array(ids[:, i : i + 1]), **{CACHE: cache})
        assert_close(out["logits"][:, 0], expected[:, i], 1e-4)
        cache = out[CACHE]
    return cache


def converted(model, *example, **keywords):
    fn, params, buffers = torch2xla.to_jax(model, example, keywords)
    return lambda *args, **kwargs: fn(params, buffers, *args, **kwargs)[0]


@pytest.mark.parametrize("kind", ["gpt2", slow("llama"), slow("gemma3_text")])
def test_a_returned_cache_can_be_passed_back(kind):
    model, ids = tiny(kind), text(9 if kind == "gemma3_text" else 5)
    call = converted(model, ids[:, :4])
    cache = assert_continues(call, call(array(ids[:, :4]))[CACHE], model, ids, 4)
    for (keys, values), layer in zip(cache, model(ids)[CACHE].layers, strict=True):
        assert_close(keys, layer.keys, 1e-4)
        assert_close(values, layer.values, 1e-4)


@pytest.mark.parametrize("kind", ["gpt2", slow("llama"), slow("gemma3_text")])
def test_a_static_cache_needs_one_program_for_every_token(kind):
    model, ids = tiny(kind), text()
    empty = StaticCache(model.config, 9)
    call = converted(model, ids[:, :4], **{CACHE: empty})
    assert empty.get_seq_length() == 0
    model(ids, **{CACHE: empty})  # which must not reach the function's default
    step = jax.jit(call)
    cache = assert_continues(step, step(array(ids[:, :4]))[CACHE], model, ids, 4)
    assert step._cache_size() == 2 and all(length == 9 for _, _, length in cache)
    assert np.isnan(step(array(ids[:, :1]), **{CACHE: cache})["logits"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text"])
def test_an_exported_step_goes_on_from_torchs_static_cache(kind):
    model, ids = tiny(kind), text(11)
    cache = StaticCache(model.config, 12)
    with torch.no_grad():
        model(ids[:, :8], **{CACHE: cache})
    data = torch2xla.export(model, (ids[:, 8:9],), {CACHE: cache}).serialize()
    assert cache.get_seq_length() == 8
    start = converted(model, ids[:, 8:9], **{CACHE: cache})(ids[:, 8:9], **{CACHE: cache})[CACHE]
    assert_continues(jax.export.deserialize(data).call, start, model, ids, 9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_an_exported_step_takes_a_growing_cache(kind):
    model, ids = tiny(kind), text()
    cache, past = model(ids[:, :4])[CACHE], {2: Dim("past", max=64)}
    shapes = {"input_ids": None, CACHE: ((past, past),)}
    data = torch2xla.export(model, (ids[:, 4:5],), {CACHE: cache}, shapes).serialize()
    start = torch2xla.export(model, (ids[:, :6],)).call(array(ids[:, :6]))[CACHE]
    assert_continues(jax.export.deserialize(data).call, start, model, ids, 6)


@pytest.mark.slow
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoders_cache(kind, is_static):
    model, source, ids = tiny(kind), text(7), text(5)
    expected = model(source, decoder_input_ids=ids).logits
    parts = StaticCache(model.config, 8), StaticCache(model.config, 7)
    first = {CACHE: EncoderDecoderCache(*parts)} if is_static else {}
    call = converted(model, source, decoder_input_ids=ids[:, :3], **first)
    out = call(array(source), decoder_input_ids=array(ids[:, :3]))
    encoded = (out["encoder_last_hidden_state"],)
    for i in (3, 4):
        token = array(ids[:, i : i + 1])
        out = call(encoder_outputs=encoded, decoder_input_ids=token, **{CACHE: out[CACHE]})
        assert_close(out["logits"][:, 0], expected[:, i], 1e-3)


class Step(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, memory):
        out = self.model(ids, **{CACHE: memory["past"]})
        return out.logits, out[CACHE]


@pytest.mark.slow
def test_flax_takes_a_cache_wherever_the_example_had_one_and_gradients_reach_it():
    model, ids = tiny("llama"), text(5)
    module = torch2xla.to_flax(Step(model), (ids[:, :4], {"past": DynamicCache()}))
    _, cache = module(array(ids[:, :4]), {"past": ()})
    gradient = jax.grad(lambda past: module(array(ids[:, 4:]), {"past": past})[0].sum())(cache)
    past = model(ids[:, :4])[CACHE]
    keys = past.layers[0].keys
    (expected,) = torch.autograd.grad(model(ids[:, 4:], **{CACHE: past}).logits.sum(), keys)
    assert_close(gradient[0][0], expected, 1e-3)


@pytest.mark.slow
def test_a_full_sliding_window_is_refused_and_a_whole_cache_works():
    model, ids = tiny("mistral"), text()
    call = converted(model, ids[:, :4])
    cache = assert_continues(call, call(array(ids[:, :4]))[CACHE], model, ids[:, :5], 4)
    with pytest.raises(torch2xla.Error, match="sliding window is full"):
        call(array(ids[:, 5:6]), **{CACHE: cache})
    with pytest.raises(torch2xla.Error, match="longer than the sliding window"):
        converted(model, ids, **{CACHE: StaticCache(model.config, 16)})
    call = converted(model, ids[:, :7], **{CACHE: DynamicCache()})
    assert_continues(call, call(array(ids[:, :7]))[CACHE], model, ids, 7)


def test_what_is_not_this_models_cache_is_an_error():
    model, ids, states = tiny("gpt2"), text(1), torch.zeros(2, 4, 3, 8)
    offloaded = DynamicCache()
    offloaded.offloading = True
    for cache, message in [
        (((states, states),) * 2, "has 2 layers, and the model's has 1"),
        ((states, states), r"must have \(keys, values\)"),
        (((states, states[0]),), r"must have \(keys, values\)"),
        (offloaded, "An offloaded DynamicCache cannot"),
        (DynamicCache(config=tiny("mamba").config), "LinearAttentionLayer cannot"),
    ]:
        with pytest.raises(torch2xla.Error, match=message):
            torch2xla.to_jax(model, (ids,), {CACHE: cache})
