"""Real checkpoints, and the scripts in examples/."""

import runpy
from pathlib import Path

import pytest
import torch

import torch2xla
from tests.helpers import heavy_torch_ops, on_xla
from tests.module.tiny_models import tiny, transformers

pytestmark = pytest.mark.slow

TEXT = "translate English to German: The lighthouse keeper climbed the stairs"


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
    ],
)
def test_greedy_tokens_are_eagers_and_no_matmul_runs_in_pytorch(name, loader):
    model = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)
    if "whisper" in name:
        sound = torch.sin(torch.arange(32_000) ** 1.5 / 2000).numpy()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        inputs = extractor(sound, sampling_rate=16_000, return_tensors="pt")
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    arguments = {**inputs, "max_new_tokens": 16, "min_new_tokens": 8, "do_sample": False}
    fast = torch2xla.wrap(model)
    with on_xla() as grown:
        assert torch.equal(fast.generate(**arguments), model.generate(**arguments))
    assert grown.xla_calls <= 4
    assert heavy_torch_ops(lambda: fast.generate(**arguments)) == []


def test_pipeline_and_save_pretrained(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = tiny("gpt2", vocab_size=len(tokenizer))

    def complete(model):
        pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
        return pipeline(TEXT, max_new_tokens=6, do_sample=False)

    fast = torch2xla.wrap(model)
    with on_xla():
        completion = complete(fast)
    fast.save_pretrained(tmp_path)
    assert completion == complete(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_clips_text_features():
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower["num_attention_heads"] = 2
    config = transformers.CLIPConfig(text_config=tower, vision_config=tower)
    model, ids = transformers.CLIPModel(config).eval(), torch.randint(100, (2, 5))
    fast = torch2xla.wrap(model)
    with torch.no_grad():
        actual, expected = fast.get_text_features(ids), model.get_text_features(ids)
        torch.testing.assert_close(dict(actual), dict(expected))
        assert heavy_torch_ops(lambda: fast.get_text_features(ids)) == []


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"]


def test_the_embeddings_example():
    main, arguments = example("embeddings"), ["--texts", "64"]
    with on_xla() as grown:
        embeddings = main(arguments)
    assert grown.xla_calls == 2  # each batch is one program
    torch.testing.assert_close(embeddings, main([*arguments, "--eager"]), atol=1e-5, rtol=1e-4)


def test_the_lora_example():
    with on_xla() as grown:
        reloaded, prompt, tokens = example("lora")(["--steps", "3"])
    # GPT-2 logs a warning before its loss, which breaks the graph. So each step has two forward and
    # two backward programs. Then come the prompt and the loop.
    assert grown.xla_calls == 3 * 4 + 2
    assert all(p.any() for name, p in reloaded.named_parameters() if "lora_B" in name)
    assert torch.equal(tokens, reloaded.generate(**prompt, max_new_tokens=12))


def test_the_chat_example():
    main, arguments = example("chat"), ["--tokens", "6"]
    with on_xla() as grown:
        messages = main(arguments)
    assert grown.xla_calls == 3 * 6  # each token is one program
    assert messages == main([*arguments, "--eager"])
