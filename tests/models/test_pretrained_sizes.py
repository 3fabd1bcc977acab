"""Real checkpoints at changing input sizes, with default options and nothing marked dynamic."""

import itertools
import random

import pytest
import torch

import torch2xla
from tests.helpers import on_xla, relative_error

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

# Dozens of layers of trained weights magnify float32's rounding.
TOLERANCE = 1e-3
WORDS = "the ship left port at dawn with a cargo of salt and came back empty in spring"


def assert_matches_at_each_size(model, inputs, outputs):
    fast = torch2xla.wrap(model.eval())
    # The first size comes again, after Dynamo has made the sizes symbolic.
    for x in [*inputs, inputs[0]]:
        with torch.no_grad():
            expected = model(x)
            with on_xla():
                actual = fast(x)
        for name in outputs:
            assert actual[name].shape == expected[name].shape
            assert relative_error(actual[name], expected[name]) < TOLERANCE, (name, x.shape)


def test_detr():
    name = "facebook/detr-resnet-50"
    model = transformers.DetrForObjectDetection.from_pretrained(name)
    sides = [(224, 288), (200, 264), (240, 300), (213, 277), (256, 259)]
    images = [torch.randn(1, 3, height, width) for height, width in sides]
    assert_matches_at_each_size(model, images, ["logits", "pred_boxes"])


def test_wav2vec2():
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    clips = [torch.randn(1, samples) for samples in (16_000, 24_000, 20_321, 32_000, 27_777)]
    assert_matches_at_each_size(model, clips, ["logits"])


def test_resnet():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    sides = [(224, 224), (200, 251), (240, 177), (213, 229), (256, 191)]
    assert_matches_at_each_size(model, [torch.randn(1, 3, *s) for s in sides], ["logits"])


def sentences(count):
    words = [
        "the",
        "ship",
        "left",
        "port",
        "at",
        "dawn",
        "with",
        "a",
        "cargo",
        "of",
        "salt",
        "and",
        "came",
        "back",
        "empty",
        "in",
        "spring",
    ]
    draw = random.Random(0)
    return [" ".join(draw.choices(words, k=draw.randint(2, 50))) for _ in range(count)]


def test_sentence_embeddings():
    library = pytest.importorskip("sentence_transformers")
    model, texts = (
        library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"),
        sentences(70),
    )

    def job(model):
        queries = [model.encode([text], convert_to_tensor=True) for text in texts[:30]]
        return torch.cat([*queries, model.encode(texts, batch_size=16, convert_to_tensor=True)])

    expected = job(model)
    with on_xla():
        assert relative_error(job(torch2xla.wrap(model)), expected) < TOLERANCE


def test_cross_encoder():
    model = pytest.importorskip("sentence_transformers").CrossEncoder(
        "cross-encoder/ms-marco-MiniLM-L6-v2"
    )
    pairs = list(itertools.pairwise(sentences(44)))
    expected = model.predict(pairs, batch_size=8, convert_to_tensor=True)
    with on_xla():
        actual = torch2xla.wrap(model).predict(pairs, batch_size=8, convert_to_tensor=True)
    assert relative_error(actual, expected) < TOLERANCE


def test_trainer_with_dynamic_padding_and_lora(tmp_path):
    peft, name = pytest.importorskip("peft"), "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token

    def losses(accelerate):
        transformers.set_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
        )
        lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        settings = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=1,
            per_device_train_batch_size=4,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        trainer = transformers.Trainer(
            accelerate(peft.get_peft_model(base, lora)),
            settings,
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=[tokenizer(text) for text in sentences(47)],
        )
        trainer.train()
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:-1]])

    expected = losses(lambda model: model)
    with on_xla():
        assert relative_error(losses(torch2xla.wrap), expected) < TOLERANCE
