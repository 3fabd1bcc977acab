"""Copying repeated blocks gives Dynamo's own graphs and guards, on deeper models of the zoo."""

import inspect

import pytest
import torch

from tests.models.zoo import ZOO
from tests.startup.reading import assert_read_as_usual, needs_copying

DEPTHS = ("num_hidden_layers", "n_layer", "num_layers", "encoder_layers", "decoder_layers")
ALWAYS_COPIED = {"bert", "gpt2", "llama", "gemma2", "mixtral", "t5", "bart", "whisper", "vit"}


@needs_copying
@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ZOO)
def test_a_deep_model_is_read_as_usual(name, trains):
    changes = {**dict.fromkeys(DEPTHS, 4), "use_cache": not trains}
    model, (inputs, *_) = ZOO[name](**changes if inspect.signature(ZOO[name]).parameters else {})
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    with torch.set_grad_enabled(trains):
        model.train(trains)(*args, **kwargs)  # which may install transformers' hooks
        copied = assert_read_as_usual(model, *args, **kwargs)
    assert copied or name not in ALWAYS_COPIED
