"""`wrap` of a diffusers or transformers pipeline."""

import copy
import pickle

import pytest
import torch
import transformers as hf

import torch2xla
from tests.helpers import counted, heavy_torch_ops, on_xla
from tests.module.tiny_models import tiny
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.module.function import restore_function
from torch2xla.module.wrapper import Wrapper

OPTIONS = {"strict": True, "cache_dir": False}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "calm", "sea", "fair", "wind"]


def tokenizer():
    return hf.BertTokenizer({word: i for i, word in enumerate(WORDS)}, model_max_length=8)


def classifier():
    sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=1)
    config = hf.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **sizes)
    model = hf.BertForSequenceClassification(config).eval()
    return hf.pipeline("text-classification", model=model, tokenizer=tokenizer(), device="cpu")


def stable_diffusion():
    diffusers = pytest.importorskip("diffusers")
    blocks = dict(block_out_channels=(4,), layers_per_block=1, norm_num_groups=2)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=8,
        attention_head_dim=2,
        **blocks,
    )
    sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=1)
    text = hf.CLIPTextConfig(vocab_size=len(WORDS), bos_token_id=2, eos_token_id=3, **sizes)
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(mid_block_add_attention=False, **blocks).eval(),
        text_encoder=hf.CLIPTextModel(text).eval(),
        tokenizer=tokenizer(),
        unet=unet.eval(),
        scheduler=diffusers.DDIMScheduler(clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline):
    generator = torch.Generator().manual_seed(0)
    return pipeline("calm sea", num_inference_steps=2, generator=generator, output_type="pt").images


def test_a_transformers_pipeline(tmp_path):
    pipeline = classifier()
    fast = torch2xla.wrap(pipeline, **OPTIONS)
    with on_xla() as grown:
        results = [*fast("calm sea"), *fast.predict(["fair wind"])]
    assert grown.xla_calls == 2
    with counted() as grown:
        expected = pipeline(["calm sea", "fair wind"])
    assert grown.xla_calls == 0 and results == [pytest.approx(r, abs=1e-5) for r in expected]

    assert isinstance(fast, type(pipeline)) and fast.tokenizer is pipeline.tokenizer
    assert torch2xla.unwrap(fast) is pipeline is fast.__wrapped__
    assert torch2xla.wrap(fast) is fast is not torch2xla.wrap(fast, cache_dir=False)
    torch2xla.warm_up(fast)
    fast.save_pretrained(tmp_path)
    assert hf.pipeline("text-classification", str(tmp_path))("calm sea") == expected[:1]


def test_the_original_never_holds_the_wrappers_models():
    pipeline = classifier()
    fast, model = torch2xla.wrap(pipeline), pipeline.model
    fast.model = fast.model.eval()
    assert pipeline.model is model and isinstance(fast.model, Wrapper)
    fast.model = own = torch2xla.wrap(model, **OPTIONS)
    assert fast.model is own


@pytest.mark.slow
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda fast: pickle.loads(pickle.dumps(fast)),
        # What a pickle holds from when a wrapped pipeline was a function.
        lambda fast: restore_function(torch2xla.unwrap(fast), Settings().to_plain()),
    ],
)
def test_copies_and_pickles(duplicate):
    pipeline = classifier()
    twin = duplicate(torch2xla.wrap(pipeline, **OPTIONS))
    with counted() as grown:
        [result] = twin("calm sea")
    assert grown.xla_calls and result == pytest.approx(pipeline("calm sea")[0], abs=1e-5)
    assert type(torch2xla.unwrap(twin)) is type(pipeline)


@pytest.mark.slow
def test_text_generation_reaches_the_wrappers_generate():
    model = tiny("llama", vocab_size=len(WORDS))
    pipeline = hf.pipeline("text-generation", model=model, tokenizer=tokenizer())
    settings = dict(max_new_tokens=6, min_new_tokens=6, do_sample=False)
    with on_xla() as grown:
        result = torch2xla.wrap(pipeline, **OPTIONS)("calm sea", **settings)
    assert result == pipeline("calm sea", **settings) and grown.xla_compiles <= 3


@pytest.mark.slow
def test_a_diffusers_pipeline(tmp_path):
    peft = pytest.importorskip("peft")
    pipeline = stable_diffusion()
    fast = torch2xla.wrap(pipeline, **OPTIONS).to("cpu")
    with on_xla():
        image = draw(fast)
    torch.testing.assert_close(image, draw(pipeline), atol=1e-4, rtol=0)
    assert heavy_torch_ops(lambda: draw(fast)) == []

    fast.save_pretrained(tmp_path / "whole")
    assert torch.equal(draw(type(pipeline).from_pretrained(tmp_path / "whole")), draw(pipeline))

    tuned = copy.deepcopy(pipeline.unet)
    tuned.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    fast.save_lora_weights(tmp_path / "lora", peft.get_peft_model_state_dict(tuned))
    fast.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    assert not any(isinstance(module, Wrapper) for module in pipeline.unet.modules())
    with on_xla():
        changed = draw(fast)
    torch.testing.assert_close(changed, draw(pipeline), atol=1e-4, rtol=0)
    assert not torch.allclose(changed, image, atol=1e-3)


@pytest.mark.slow
def test_a_pipeline_inside_another():
    class Twice(hf.TextClassificationPipeline):
        def __call__(self, text):
            return self.inner(text) + super().__call__(text)

    inner = classifier()
    outer = Twice(model=inner.model, tokenizer=inner.tokenizer)
    outer.inner = inner
    with on_xla() as grown:
        results = torch2xla.wrap(outer, **OPTIONS)("calm sea")
    assert grown.xla_calls == 2
    assert results == [pytest.approx(result, abs=1e-5) for result in outer("calm sea")]


@pytest.mark.slow
def test_a_modular_pipeline():
    modular = pytest.importorskip("diffusers.modular_pipelines")
    vae = stable_diffusion().vae

    class Decode(modular.ModularPipelineBlocks):
        expected_components = (modular.ComponentSpec("vae", type(vae)),)
        inputs = (modular.InputParam("latents"),)
        intermediate_outputs = (modular.OutputParam("images"),)

        def __call__(self, components, state):
            assert not torch.compiler.is_compiling()
            state.set("images", components.vae.decode(state.get("latents")).sample)
            return components, state

    pipeline = Decode().init_pipeline()
    fast = torch2xla.wrap(pipeline, **OPTIONS)
    fast.update_components(vae=vae)
    assert fast.to("cpu") is fast and pipeline.vae is vae
    arguments = {"latents": torch.randn(1, 4, 8, 8), "output": "images"}
    with on_xla():
        images = fast(**arguments)
    torch.testing.assert_close(images, pipeline(**arguments), atol=1e-4, rtol=0)


def test_explain_asks_for_a_model_inside():
    with pytest.raises(torch2xla.Error, match="TextClassificationPipeline is a pipeline"):
        torch2xla.explain(classifier(), ("calm sea",))
