"""export_generate gives eager's tokens, from its bytes."""

import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch import nn

import torch2xla
from tests.helpers import heavy_torch_ops
from tests.module.tiny_models import EOS, PAD, VOCABULARY, prompts, tiny, transformers

slow = partial(pytest.param, marks=pytest.mark.slow)


def loaded(model, inputs, **settings):
    return jax.export.deserialize(torch2xla.export_generate(model, inputs, **settings).serialize())


def arrays(inputs):
    return [tensor.numpy() for tensor in inputs.values()]


def assert_same_tokens(actual, expected, pad=PAD):
    """Eager stops when every sequence has ended, and the exported function pads from there."""
    assert actual.dtype == np.int32
    np.testing.assert_array_equal(actual[:, : expected.shape[1]], expected)
    assert (np.asarray(actual)[:, expected.shape[1] :] == pad).all()


def assert_follows_eager(model, example, *requests, **settings):
    exported = loaded(model, example, **settings)
    for inputs in requests:
        assert_same_tokens(exported.call(*arrays(inputs)), model.generate(**inputs, **settings))
    return exported


def batch(model, *lengths):
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 8, 20)}
    return prompts(*lengths, side="right" if model.config.is_encoder_decoder else "left")


def test_a_decoder_takes_any_request_up_to_the_example_and_names_its_limits():
    model, settings = tiny("llama"), {"max_new_tokens": 8, "repetition_penalty": 1.5}
    exported = assert_follows_eager(model, prompts(9, 9, 9), prompts(3, 5), **settings)
    request = arrays(prompts(3, 5))
    assert exported.call(*request).shape == (2, 13)
    assert heavy_torch_ops(lambda: exported.call(*request)) == []
    with pytest.raises(ValueError, match="variable 'room_within_prompt_length_limit_of_9'"):
        exported.call(*arrays(prompts(10)))
    with pytest.raises(ValueError, match="variable 'room_within_batch_limit_of_3'"):
        exported.call(*arrays(prompts(2, 2, 2, 2)))
    request[0][0, -1] = VOCABULARY
    assert (exported.call(*request) == np.iinfo(np.int32).min).all()


KINDS = "gpt2 bloom falcon qwen3 gemma2 gptj opt mistral mixtral gemma3_text t5 bart marian whisper"


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS.split())
def test_each_architecture(kind):
    model = tiny(kind)
    requests = batch(model, 9, 4, 6), batch(model, 3, 5)
    assert_follows_eager(model, batch(model, 9, 9, 9), *requests, max_new_tokens=10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 12, "min_length": 8, "forced_eos_token_id": EOS},
        {"max_new_tokens": 6, "min_new_tokens": 3, "forced_eos_token_id": EOS},
        {"max_new_tokens": 6, "min_length": 7},
        {"max_new_tokens": 1},
        {"max_new_tokens": 6, "suppress_tokens": list(range(0, VOCABULARY, 2))},
        {"max_new_tokens": 6, "begin_suppress_tokens": list(range(1, 90))},
        {"max_new_tokens": 6, "begin_suppress_tokens": list(range(90)), "forced_bos_token_id": 9},
        {"max_new_tokens": 6, "use_cache": False, "renormalize_logits": True},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_setting_counts_from_each_requests_own_length(settings):
    # With many end tokens, sequences end early and at different steps.
    settings = {"eos_token_id": [EOS, *range(50, VOCABULARY)], **settings}
    requests = prompts(8, 3, 5), prompts(4, 2, 4, seed=1), prompts(1, 1)
    assert_follows_eager(tiny("gpt2"), prompts(8, 8, 8), *requests, **settings)


@pytest.mark.slow
def test_the_repetition_penalty_spares_each_requests_own_padding():
    model, request = tiny("gpt2"), prompts(6, 2)
    settings = {"max_new_tokens": 4, "repetition_penalty": 50.0}
    favourite = model.generate(**request, **settings)[1, 6]
    request["input_ids"][1, :4] = favourite
    assert_follows_eager(model, prompts(6, 6), request, **settings)


@pytest.mark.slow
def test_other_inputs_and_their_order():
    model, request = tiny("gpt2"), prompts(5, 3)
    ids, mask = request.values()
    example = {"input_ids": prompts(7, 7)["input_ids"]}
    assert_follows_eager(model, example, {"input_ids": ids}, max_new_tokens=5)

    def with_others(ids, mask):
        others = {"token_type_ids": ids.flip(1), "position_ids": 2 * mask.cumsum(1)}
        return {"attention_mask": mask.bool(), **others, "input_ids": ids}

    example = with_others(*prompts(7, 7).values())
    assert_follows_eager(model, example, with_others(ids, mask), max_new_tokens=5)


@pytest.mark.slow
@pytest.mark.parametrize("first", [2, 30])
def test_a_decoder_prompt_with_or_without_the_start_token(first):
    model = tiny("bart")
    example = {**batch(model, 6, 6), "decoder_input_ids": torch.tensor([[first, 5], [first, 6]])}
    request = {**batch(model, 4, 3), "decoder_input_ids": torch.tensor([[first, 7], [first, 8]])}
    exported = assert_follows_eager(model, example, request, max_new_tokens=5)
    request["decoder_input_ids"][:, 0] = 32 - first
    assert (exported.call(*arrays(request)) < 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"language": "fr"}, {"prompt_ids": torch.tensor([11, 12, 13])}], ids=str
)
def test_whisper_tells_each_requests_language(settings):
    model = tiny("whisper")
    codes = ("en", "fr", "de", "es", "it", "nl", "pl", "pt")
    languages = {f"<|{code}|>": 80 + i for i, code in enumerate(codes)}
    model.generation_config.lang_to_id = languages
    model.generation_config._from_model_config = False
    request = {"input_features": 3 * torch.randn(8, 8, 20)}
    assert len(model.detect_language(**request).unique()) > 1
    example = {"input_features": torch.zeros(8, 8, 20)}
    assert_follows_eager(model, example, request, max_new_tokens=6, **settings)


@pytest.mark.slow
def test_sampling_follows_the_key_and_eagers_distribution():
    model, inputs, count = tiny("gpt2"), prompts(4), 4000
    settings = {"do_sample": True, "temperature": 2.0, "top_k": 12, "top_p": 0.8}
    settings |= {"max_new_tokens": 2, "num_return_sequences": count}
    exported = loaded(model, prompts(6, 6), **settings)
    first, again, other = (exported.call(*arrays(inputs), jax.random.key(k)) for k in (0, 0, 1))
    assert first.shape == (count, 6) and (first == again).all() and (first != other).any()

    # Each row's own probabilities, given its earlier tokens, add up to the expected counts.
    tokens = torch.tensor(np.asarray(first)).long()
    for step in (4, 5):
        scores = model(tokens[:, :step]).logits[:, -1].detach() / 2.0
        for warper in transformers.TopKLogitsWarper(12), transformers.TopPLogitsWarper(0.8):
            scores = warper(None, scores)
        chances, is_live = scores.softmax(-1), tokens[:, step - 1] != EOS
        chances, chosen = chances[is_live], tokens[is_live, step]
        assert chances.gather(1, chosen[:, None]).min() > 0
        expected, counts = chances.sum(0), chosen.bincount(minlength=VOCABULARY)
        assert ((counts - expected).abs() <= 5 * expected.sqrt() + 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_lora_with_weights_passed_in_for_every_platform(x64):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, inputs = peft.get_peft_model(tiny("llama"), lora).eval(), prompts(5, 3)
    with jax.enable_x64(x64):
        options = {"platforms": ["cpu", "cuda", "tpu"], "embed_weights": False}
        exported = loaded(torch2xla.wrap(model), inputs, **options, max_new_tokens=6)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data *= -3
        _, params, buffers = torch2xla.to_jax(model, (), inputs)
        tokens = exported.call(params, buffers, *(x.int().numpy() for x in inputs.values()))
    assert_same_tokens(tokens, model.generate(**inputs, max_new_tokens=6))


def test_a_setting_that_cannot_be_exported_is_named():
    model = tiny("gpt2")
    for name, value in {
        "num_beams": 2,
        "no_repeat_ngram_size": 2,
        "bad_words_ids": [[3]],
        "max_time": 1.0,
        "stop_strings": ["."],
        "streamer": object(),
        "assistant_model": model,
        "logits_processor": [transformers.TopKLogitsWarper(2)],
        "return_dict_in_generate": True,
        "cache_implementation": "quantized",
    }.items():
        with pytest.raises(torch2xla.Error, match=f"^{name} cannot be exported, since"):
            torch2xla.export_generate(model, prompts(3), **{name: value})
    with pytest.raises(torch2xla.Error, match="max_new_token'"):
        torch2xla.export_generate(model, prompts(3), max_new_token=3)
    model.generation_config.num_beams = 4
    with pytest.raises(torch2xla.Error, match="generation config sets it: pass num_beams=1"):
        torch2xla.export_generate(model, prompts(3))
    with pytest.raises(torch2xla.Error, match=r"^return_timestamps cannot"):
        torch2xla.export_generate(w := tiny("whisper"), batch(w, 1), return_timestamps=True)


def test_models_and_inputs_that_cannot_be_exported():
    model, hooked, inputs = tiny("gpt2"), tiny("gpt2"), prompts(3, 2)
    hooked.lm_head.register_forward_hook(lambda *_: None)
    for subject, given, message in [
        (nn.Linear(2, 2), inputs, "not a transformers model that can generate"),
        (tiny("gpt_neo"), inputs, "GPTNeoForCausalLM's generate cannot be exported"),
        (hooked, inputs, "forward hooks"),
        (model, inputs["input_ids"], "inputs must be a dict"),
        (model, {"input_ids": [[1, 2]]}, "must be a tensor"),
        (model, {"attention_mask": inputs["attention_mask"]}, "lacks input_ids"),
        (model, {"inputs_embeds": torch.zeros(1, 2, 32)}, "cannot take the input inputs_embeds"),
        (model, {**inputs, "attention_mask": torch.ones(2, 4)}, r"has the shape \[2, 4\]"),
        (tiny("gpt2").train(), inputs, r"(?s)dropout.*model\.eval"),
    ]:
        with pytest.raises(torch2xla.Error, match=message):
            torch2xla.export_generate(subject, given, max_new_tokens=2)


SERVER = """
import sys
sys.modules.update(torch=None, torch2xla=None, transformers=None)  # so that importing them fails
import jax, numpy as np
generate = jax.export.deserialize(bytearray(open("model.bin", "rb").read()))
np.save("tokens.npy", generate.call(*np.load("request.npz").values()))
"""

TEXTS = ["translate English to German: The lighthouse keeper climbed the stairs", "Three colours:"]


def serve(folder, model, example, request, pad, **settings):
    """Checks the tokens of a process without torch, and gives the file's size."""
    data = torch2xla.export_generate(model, example, **settings).serialize()
    size = (folder / "model.bin").write_bytes(data)
    del data
    np.savez(folder / "request.npz", *arrays(request))
    subprocess.run([sys.executable, "-c", SERVER], cwd=folder, check=True)
    expected = model.generate(**request, **settings)
    assert len(expected.unique()) > 4
    assert_same_tokens(np.load(folder / "tokens.npy"), expected, pad)
    (folder / "model.bin").unlink()
    return size


def tokenized(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    example = tokenizer(TEXTS, padding="max_length", max_length=24, return_tensors="pt")
    return example, tokenizer(TEXTS, padding=True, return_tensors="pt"), tokenizer.pad_token_id


@pytest.mark.slow
def test_smollm2_in_float32_and_with_int8_weights(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    full = serve(tmp_path, model, *tokenized(name, "left"), max_new_tokens=16)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    small = serve(tmp_path, model, *tokenized(name, "left"), max_new_tokens=16)
    print(f"float32 {full} bytes, int8 {small}")
    assert small < 0.6 * full


@pytest.mark.slow
def test_t5_small(tmp_path):
    name = "google-t5/t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    serve(tmp_path, model, *tokenized(name, "right"), max_new_tokens=16)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"language": "de", "task": "translate"}], ids=str)
def test_whisper_tiny(tmp_path, settings):
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    sounds = [torch.sin(torch.arange(n) ** 1.5 / n * 16).numpy() for n in (32_000, 9_000)]
    request = transformers.AutoFeatureExtractor.from_pretrained(name)(
        sounds, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True
    )
    example = {key: torch.ones_like(value) for key, value in request.items()}
    settings = {"max_new_tokens": 16, "min_new_tokens": 6, **settings}
    serve(tmp_path, model, example, request, model.generation_config.pad_token_id, **settings)
