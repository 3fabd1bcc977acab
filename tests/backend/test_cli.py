import math
import sys

import pytest
import torch
import transformers as hf

import torch2xla
from torch2xla.cli import check, main, models
from torch2xla.converters import TABLE

SIZES = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
TEXT = dict(SIZES, vocab_size=64, bos_token_id=1, eos_token_id=2, pad_token_id=0)
IMAGE = dict(SIZES, image_size=16, patch_size=8)
WHISPER = dict(TEXT, decoder_layers=1, decoder_attention_heads=2, decoder_start_token_id=1)

FAMILIES = {
    "text": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), ["input_ids"]),
    "vision": (lambda: hf.ViTModel(hf.ViTConfig(**IMAGE)), ["pixel_values"]),
    "encoder-decoder": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(**TEXT, d_ff=8, num_decoder_layers=1)),
        ["decoder_input_ids", "input_ids"],
    ),
    "spectrogram": (
        lambda: hf.WhisperModel(hf.WhisperConfig(**WHISPER, max_source_positions=8)),
        ["decoder_input_ids", "input_features"],
    ),
    "waveform": (
        lambda: hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**TEXT, conv_dim=[4] * 7)),
        ["input_values"],
    ),
    "text and image": (
        lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=IMAGE)),
        ["input_ids", "pixel_values"],
    ),
}


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(check, "_MOST_ROUNDS", 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_inputs_are_made_up_for_each_kind_of_model(family, tmp_path):
    make, names = FAMILIES[family]
    make().save_pretrained(tmp_path)
    model, inputs = models.from_hugging_face(str(tmp_path))
    assert sorted(inputs) == names and not model.training


@pytest.mark.slow
def test_check_reports_on_a_folder(tmp_path, capsys):
    FAMILIES["text"][0]().save_pretrained(tmp_path)
    assert main(["check", str(tmp_path)]) == 0
    out, progress = capsys.readouterr()
    assert "Compiling" in progress
    for part in ("1 XLA program", "BertForMaskedLM", "Difference", "Compile time", "Speed-up"):
        assert part in out
    assert "Outside XLA  no ops" in out and "OK" in out.splitlines()[-1]


def test_check_fails_on_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(TABLE, "custom", {})
    monkeypatch.setattr(models.Transformer.__init__, "__defaults__", (16, 1))
    torch2xla.register_converter(torch.ops.aten.gelu.default)(lambda ctx, x: x)
    assert main(["check"]) == 1
    assert "FAILED: the answers differ" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("actual", "error"),
    [
        ([4.0, -math.inf, math.nan], 0),
        ([3.0, -math.inf, math.nan], 0.25),
        ([4.0, 0.0, math.nan], math.inf),
        ([4.0, -math.inf, 0.0], math.inf),
        ([4.0], math.inf),
    ],
)
def test_the_difference_is_not_hidden_by_nan_or_infinity(actual, error):
    expected = torch.tensor([4.0, -math.inf, math.nan])
    assert check.largest_error({"y": torch.tensor(actual)}, {"y": expected}) == error


def test_a_folder_with_no_model(tmp_path, capsys):
    assert main(["check", str(tmp_path)]) == 2
    assert "save_pretrained" in capsys.readouterr().err


def test_a_model_without_transformers(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["check", "some/model"]) == 2
    assert "pip install transformers" in capsys.readouterr().err
