"""`generate` for state-space and hybrid models."""

import jax
import pytest
import torch

import torch2xla
from tests.generation.test_export import assert_follows_eager
from tests.generation.test_generate import assert_generates_as_eager, comparable, wrap
from tests.helpers import counted, heavy_torch_ops, on_xla
from tests.module.tiny_models import RECURRENT, prompts, tiny, transformers
from torch2xla._compat._transformers import CACHE, HAS_RECURRENT_LAYERS
from torch2xla.errors import FallbackWarning

pytestmark = pytest.mark.skipif(not HAS_RECURRENT_LAYERS, reason="transformers is too old")
slow = pytest.mark.slow
WHOLE = {"return_dict_in_generate": True, "eos_token_id": None}


@pytest.mark.parametrize(
    "kind", [kind if kind == "bamba" else pytest.param(kind, marks=slow) for kind in RECURRENT]
)
def test_prompts_of_one_bucket_share_two_programs(kind):
    fast = wrap(tiny(kind))
    grown = assert_generates_as_eager(fast, **prompts(9, 4), max_new_tokens=12, **WHOLE)
    assert grown.xla_compiles == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths, new in [((2, 2), 30), ((16, 1), 3), ((3, 13), 1), ((9, 4), 12)]:
            inputs = prompts(*lengths, seed=new)
            grown = assert_generates_as_eager(fast, **inputs, max_new_tokens=new, **WHOLE)
            assert (grown.xla_compiles, grown.xla_calls) == (0, min(new, 2))


@slow
@pytest.mark.parametrize("kind", ["mamba2", "jamba"])
def test_many_lengths_take_a_program_for_each_bucket(kind):
    fast = wrap(tiny(kind))
    sizes = zip(range(5, 61, 6), (50, 10, 33, 21, 47, 12, 28, 40, 15, 50), strict=True)
    calls = [{**prompts(n, seed=n), "max_new_tokens": new} for n, new in sizes]
    assert sum(assert_generates_as_eager(fast, **call).xla_compiles for call in calls) == 4
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in range(2, 64, 5):
            grown = assert_generates_as_eager(fast, **prompts(length), max_new_tokens=length)
            assert grown.xla_compiles == 0
    assert heavy_torch_ops(lambda: fast.generate(**calls[0])) == []
    assert_generates_as_eager(fast, **prompts(7, 3, 5), max_new_tokens=9, **WHOLE)


@slow
@pytest.mark.parametrize("kind", ["mamba", "bamba"])
def test_searches_and_what_they_return(kind):
    model = tiny(kind)
    fast, common = wrap(model), {"max_new_tokens": 7, **WHOLE}
    for inputs, settings in [
        (prompts(9, 4, 6), {"do_sample": True, "top_k": 20}),
        (prompts(9, 4, 6), {"output_scores": True}),
        (prompts(9, 4), {"num_beams": 2, "output_scores": True}),
        (prompts(5), {"num_beams": 3, "do_sample": True}),
        (prompts(6, 6, 6), {"output_hidden_states": True}),
        (prompts(1, 1, 1), {}),
    ]:
        assert_generates_as_eager(fast, **inputs, **settings, **common)
    if kind == "mamba":  # Bamba's generate takes none
        assert_generates_as_eager(fast, inputs_embeds=torch.randn(3, 5, 16), **common)

    class Streamer(list):
        put, end = list.append, list.reverse

    arguments = {**prompts(7, 3, 5), "max_new_tokens": 5}
    with on_xla():
        fast.generate(**arguments, streamer=(actual := Streamer()))
    model.generate(**arguments, streamer=(expected := Streamer()))
    torch.testing.assert_close(actual, expected)


@slow
def test_attentions_and_a_growing_cache(monkeypatch):
    monkeypatch.setattr("torch2xla.generation.cache.MAX_RESERVED", 8)
    model = tiny("lfm2", attn_implementation="eager")
    fast = wrap(model)
    assert_generates_as_eager(fast, **prompts(5), max_new_tokens=3, output_attentions=True, **WHOLE)
    assert_generates_as_eager(fast, **prompts(5), max_new_tokens=140, **WHOLE)
    assert_generates_as_eager(fast, **prompts(5), max_new_tokens=9, cache_implementation="static")


@slow
@pytest.mark.filterwarnings("ignore::torch2xla.errors.FallbackWarning")
@pytest.mark.parametrize("kind", ["mamba", "falcon_h1", "lfm2"])
def test_a_chat_goes_back_and_forth_between_the_wrapper_and_eager(kind):
    model = tiny(kind)
    fast = torch2xla.wrap(model, cache_dir=False)

    def chat(*speakers):
        cache, ids = transformers.DynamicCache(config=model.config), torch.zeros(1, 0).long()
        for speaker, length in zip(speakers, (6, 5, 4, 0, 7), strict=True):
            ids = torch.cat([ids, torch.arange(3, 3 + length)[None]], 1)
            inputs = {"attention_mask": torch.ones_like(ids), CACHE: cache}
            ids = speaker.generate(ids, **inputs, max_new_tokens=4, eos_token_id=None)
        return ids, comparable(cache)

    with counted() as grown:
        actual = chat(fast, model, fast, fast, fast)
    assert grown.xla_calls >= 4
    torch.testing.assert_close(actual, chat(*[model] * 5), atol=2e-4, rtol=1e-3)


def leaky():
    """The delta rule has no mask after its convolution, so a bias there reaches the state."""
    model = tiny("qwen3_5_text")
    convolution = model.model.layers[0].linear_attn.conv1d
    convolution.bias = torch.nn.Parameter(torch.zeros(convolution.out_channels))
    return model, convolution.bias


@slow
def test_a_model_that_padding_would_reach_is_not_padded():
    model, bias = leaky()
    fast, arguments = wrap(model), {**prompts(5), "max_new_tokens": 4, **WHOLE}
    assert_generates_as_eager(fast, **arguments)
    bias.data.normal_()
    with pytest.warns(FallbackWarning, match="masked tokens change its state"), on_xla():
        actual = fast.generate(**arguments)
    expected = model.generate(**arguments)
    torch.testing.assert_close(comparable(actual), comparable(expected), atol=2e-4, rtol=1e-3)
    with pytest.raises(torch2xla.Error, match="masked tokens change its state"):
        torch2xla.export_generate(model, prompts(5), max_new_tokens=4)


@slow
@pytest.mark.filterwarnings("ignore:This call has a new shape")
def test_assisted_decoding_takes_the_ordinary_path():
    model = tiny("lfm2")
    arguments = {**prompts(5), "max_new_tokens": 2, "prompt_lookup_num_tokens": 2}
    with pytest.warns(FallbackWarning, match="recurrent state back"):
        actual = torch2xla.wrap(model).generate(**arguments)
    assert torch.equal(actual, model.generate(**arguments))


@slow
def test_on_a_device_that_torch_cannot_see():
    fast = torch2xla.wrap(tiny("falcon_h1"), device=jax.devices()[-1], cache_dir=False)
    for inputs, settings in [(prompts(9, 4), {}), (prompts(5), {"num_beams": 2})]:
        assert_generates_as_eager(fast, **inputs, **settings, max_new_tokens=7, **WHOLE)


@slow
def test_warm_up_compiles_the_buckets_in_between():
    fast = wrap(tiny("lfm2"))
    for length in (5, 40):
        fast.generate(**prompts(length), max_new_tokens=4)
    torch2xla.warm_up(fast)
    assert assert_generates_as_eager(fast, **prompts(20), max_new_tokens=4).xla_compiles == 0


@slow
@pytest.mark.parametrize("kind", ["mamba", "bamba", "lfm2"])
def test_export_generate(kind):
    requests = prompts(9, 4, 6), prompts(3, 5), prompts(1)
    assert_follows_eager(tiny(kind), prompts(9, 9, 9), *requests, max_new_tokens=10)
