"""`generate` pads, and skips Python between tokens, only where that changes nothing."""

import random
import warnings

import pytest
import torch
from torch import nn

import torch2xla
from tests.generation.test_export import assert_follows_eager
from tests.generation.test_generate import assert_generates_as_eager, comparable
from tests.helpers import counted
from tests.module.tiny_models import VOCABULARY, prompts, tiny, transformers
from torch2xla.errors import FallbackWarning

slow = pytest.mark.slow
WHOLE = {"max_new_tokens": 4, "eos_token_id": None, "return_dict_in_generate": True}


class Around(nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, x):
        return self.change(self.inner(x))


def llama_with(change):
    """The change is to the embeddings, so that the returned cache shows it too."""
    model = tiny("llama")
    model.model.embed_tokens = Around(model.model.embed_tokens, change)
    return model


def assert_same_results(model, **arguments):
    """On whichever route. Gives the reasons of the warnings."""
    expected = model.generate(**arguments)
    with counted() as grown, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        actual = torch2xla.wrap(model, cache_dir=False).generate(**arguments)
    assert grown.xla_calls > 0
    torch.testing.assert_close(comparable(actual), comparable(expected), atol=2e-4, rtol=1e-3)
    return " ".join(str(warning.message) for warning in caught)


def steer_last(x):
    x = x.clone()
    x[:, -1] += 1
    return x


@pytest.mark.parametrize(
    "change",
    [
        steer_last,
        pytest.param(lambda x: x - x.mean(1, keepdim=True) / 2, marks=slow, id="token mean"),
        pytest.param(lambda x: x - x.mean(0), marks=slow, id="batch mean"),
        pytest.param(lambda x: x / x.shape[1], marks=slow, id="length as a value"),
        pytest.param(lambda x: x * len(x), marks=slow, id="batch size as a value"),
        pytest.param(lambda x: -x if x.shape[1] > 8 else x, marks=slow, id="length in a test"),
        pytest.param(nn.Softmax(dim=1), marks=slow, id="a layer of torch"),
    ],
)
def test_code_that_would_see_padding_gets_none(change):
    reasons = assert_same_results(llama_with(change), **prompts(5, 5, 5), **WHOLE)
    assert "static cache" not in reasons


@slow
def test_code_in_each_of_several_repeated_blocks(tmp_path):
    model, inputs = tiny("llama", num_hidden_layers=4), {**prompts(5), "max_new_tokens": 1}
    for layer in model.model.layers:
        layer.mlp = Around(layer.mlp, steer_last)
    settings = {**inputs, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**settings).logits
    for _ in ("traced", "from the disk cache"):
        actual = torch2xla.wrap(model, cache_dir=tmp_path).generate(**settings).logits
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


@slow
def test_a_layer_of_torch_in_place_of_transformers_own():
    model = tiny("llama")
    model.model.layers[0].input_layernorm = nn.Softmax(dim=1)
    assert_same_results(model, **prompts(5), **WHOLE)


@slow
def test_a_patched_function_of_transformers(monkeypatch):
    source = transformers.models.llama.modeling_llama
    monkeypatch.setattr(source, "rotate_half", lambda x: x.flip(2))
    assert_same_results(tiny("llama"), **prompts(5), **WHOLE)
    with pytest.raises(torch2xla.Error, match="prompt cannot be padded"):
        torch2xla.export_generate(tiny("llama"), prompts(5), max_new_tokens=3)


@slow
def test_a_patched_function_that_dynamo_does_not_trace(monkeypatch):
    hidden = torch.compiler.disable(lambda x: x.flip(2))
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", hidden)
    assert_same_results(tiny("llama"), **prompts(5), **{**WHOLE, "max_new_tokens": 1})


@slow
def test_code_in_an_encoder():
    model = tiny("t5")
    encoder = model.encoder
    encoder.final_layer_norm = Around(encoder.final_layer_norm, lambda x: x + x.mean(1, True))
    assert_same_results(model, **prompts(5, 5, 5), **WHOLE)


@slow
@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_code_that_treats_each_token_by_itself_keeps_the_buckets_and_the_loop(kind):
    model, adapter = tiny(kind), nn.Sequential(nn.Linear(32, 4), nn.GELU(), nn.Linear(4, 32))
    model.lm_head.register_forward_pre_hook(lambda _, args: args[0] + adapter(args[0]))
    embedding = (model.decoder if kind == "t5" else model).get_input_embeddings()
    embedding.register_forward_hook(lambda _, args, x: x + adapter(x) * x.norm(dim=-1)[..., None])
    fast = torch2xla.wrap(model, cache_dir=False)
    grown = [assert_generates_as_eager(fast, **prompts(*n), **WHOLE) for n in [(5, 4, 3), [9] * 4]]
    assert (grown[1].xla_compiles, grown[1].xla_calls) == (0, 2 + (kind == "t5"))


@slow
@pytest.mark.parametrize(
    "change",
    [lambda mask: None, lambda mask: mask if mask is None else torch.ones_like(mask)],
    ids=["dropped", "replaced"],
)
def test_attention_without_its_mask_gets_no_empty_slots(change):
    model = tiny("llama")
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kw: (args, {**kw, "attention_mask": change(kw["attention_mask"])}),
        with_kwargs=True,
    )
    assert "might see its padding" in assert_same_results(model, **prompts(5), **WHOLE)


@slow
def test_a_hook_keeps_what_it_would_in_eager():
    model, kept = tiny("llama"), []
    model.model.norm.register_forward_hook(lambda _, args, x: kept.append(x))
    assert "static cache" not in assert_same_results(model, **prompts(5, 5, 5), **WHOLE)
    torch.testing.assert_close(kept[4:], kept[:4], atol=2e-4, rtol=1e-3)


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize("change", [Counter(), pytest.param("random", marks=slow)])
def test_python_runs_for_each_token(change):
    model = llama_with((lambda x: x * random.uniform(-1, 1)) if change == "random" else change)
    counter, results = model.model.embed_tokens.change, []
    for run in (model, torch2xla.wrap(model, cache_dir=False)):
        counter.calls = 0
        random.seed(0)
        with counted() as grown:
            output = run.generate(**prompts(1), **WHOLE)
        results.append((comparable(output), counter.calls, random.random()))
    assert grown.xla_calls >= 4
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=slow)])
def test_a_window_that_only_the_cache_applies(cache):
    model, settings = tiny("llama", sliding_window=6), {**WHOLE, "cache_implementation": cache}
    settings["return_dict_in_generate"] = cache == "dynamic"
    assert "sliding window" in assert_same_results(model, **prompts(4), **settings)
    with pytest.raises(torch2xla.Error, match="sliding window"):
        torch2xla.export_generate(model, prompts(4), max_new_tokens=4)


def test_a_row_of_padding_is_never_fed_the_pad_token():
    fast = torch2xla.wrap(tiny("gpt2"), cache_dir=False)
    assert_generates_as_eager(fast, **prompts(5, 4, 3), **WHOLE, pad_token_id=VOCABULARY)


@slow
@pytest.mark.parametrize("method", ["PrefixTuningConfig", "PromptTuningConfig"])
def test_prompt_learning(method):
    peft = pytest.importorskip("peft")
    config = getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny("llama"), config).eval()
    assert "static cache" not in assert_same_results(model, **prompts(5, 3, 4), **WHOLE)


@slow
def test_export_asks_for_the_same_proof():
    for change, cause in [(steer_last, "prompt cannot be padded"), (Counter(), "needs Python")]:
        with pytest.raises(torch2xla.Error, match=cause):
            torch2xla.export_generate(llama_with(change), prompts(5), max_new_tokens=3)
    assert_follows_eager(llama_with(torch.tanh), prompts(5, 5), prompts(3), max_new_tokens=3)
