"""Real checkpoints at five input sizes, with default options and nothing marked dynamic."""

import pytest
import torch

import torch2xla
from tests.helpers import on_xla, relative_error

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

# Dozens of layers of trained weights magnify float32's rounding.
TOLERANCE = 1e-3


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
