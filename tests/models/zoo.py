"""Tiny models of many architectures, built from configs with random weights."""

import pytest
import torch
from torch import nn

from tests.models.inputs import (
    BATCHES,
    LENGTHS,
    SIDES,
    VOCAB,
    audio,
    ids,
    image_batches,
    images,
    labelled,
    pixel_batches,
    pixels,
    segmented,
    together,
    token_batch,
    tokens,
)

# Each builder returns a model, and its keyword or positional inputs at three sizes.
ZOO = {}


def architecture(build):
    ZOO[build.__name__] = build
    return build


def hugging_face(name, class_name, inputs, **config):
    def build(**changes):
        cls = getattr(pytest.importorskip("transformers"), class_name)
        changed = {name: changes.get(name, value) for name, value in config.items()}
        return cls(cls.config_class(**changed)), inputs()

    ZOO[name] = build


def timm_model(name, sides=SIDES, **config):
    def build():
        timm = pytest.importorskip("timm")
        return timm.create_model(name, num_classes=5, **config), images(sides)

    ZOO[f"timm_{name}"] = build


LAYER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
TEXT = dict(LAYER, vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2)
DECODER = dict(TEXT, num_key_value_heads=2, head_dim=8, use_cache=False)
VISION = dict(LAYER, image_size=32, patch_size=8)
WHOLE_PATCHES = ((40, 56), (48, 40), (56, 64))
SEQ2SEQ = dict(
    d_model=32,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
)
IDS = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False)

# Text encoders.
hugging_face("bert", "BertForMaskedLM", labelled, **TEXT)
hugging_face(
    "deberta_v2",
    "DebertaV2Model",
    tokens,
    **TEXT,
    relative_attention=True,
    pos_att_type=["p2c", "c2p"],
    position_buckets=8,
)
hugging_face(
    "modernbert",
    "ModernBertModel",
    tokens,
    **dict(TEXT, num_hidden_layers=2),
    local_attention=4,
    cls_token_id=1,
    sep_token_id=2,
)
hugging_face("fnet", "FNetModel", ids, **TEXT)

# Decoders, with sliding windows in Mistral and Gemma.
hugging_face("gpt2", "GPT2LMHeadModel", labelled, **IDS, n_embd=32, n_layer=1, n_head=4)
hugging_face("llama", "LlamaForCausalLM", labelled, **DECODER)
hugging_face("mistral", "MistralForCausalLM", labelled, **DECODER, sliding_window=4)
hugging_face(
    "gemma2", "Gemma2ForCausalLM", labelled, **dict(DECODER, num_hidden_layers=2), sliding_window=4
)
hugging_face("bloom", "BloomForCausalLM", labelled, **IDS, hidden_size=32, n_layer=1, n_head=4)
hugging_face("gpt_neox", "GPTNeoXForCausalLM", labelled, **TEXT, use_cache=False)

# Mixtures of experts.
hugging_face(
    "mixtral",
    "MixtralForCausalLM",
    labelled,
    **DECODER,
    num_local_experts=4,
    experts_implementation="grouped_mm",
)
hugging_face(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    labelled,
    **DECODER,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
    experts_implementation="batched_mm",
)
hugging_face(
    "gpt_oss",
    "GptOssForCausalLM",
    labelled,
    **DECODER,
    num_local_experts=4,
    num_experts_per_tok=2,
    sliding_window=4,
)

# State-space models.
hugging_face(
    "mamba",
    "MambaForCausalLM",
    # It loops over the length in Python, so only the batch can be symbolic.
    lambda: [token_batch(batch, 6) for batch in BATCHES],
    **IDS,
    hidden_size=16,
    state_size=4,
    num_hidden_layers=1,
)
hugging_face(
    "mamba2",
    "Mamba2ForCausalLM",
    tokens,
    **IDS,
    hidden_size=16,
    state_size=4,
    num_hidden_layers=1,
    num_heads=4,
    head_dim=8,
    n_groups=1,
    chunk_size=8,
)

# Encoder-decoders.
hugging_face(
    "t5",
    "T5ForConditionalGeneration",
    labelled,
    **IDS,
    d_model=32,
    d_kv=8,
    d_ff=48,
    num_layers=1,
    num_heads=4,
    decoder_start_token_id=0,
)
hugging_face("bart", "BartForConditionalGeneration", labelled, **IDS, **SEQ2SEQ)

# Speech.
hugging_face(
    "whisper",
    "WhisperForConditionalGeneration",
    lambda: together([{"input_features": torch.randn(2, 8, 20)}] * 3, ids("decoder_input_ids")),
    **IDS,
    **SEQ2SEQ,
    num_mel_bins=8,
    max_source_positions=10,
    decoder_start_token_id=1,
)
hugging_face(
    "wav2vec2",
    "Wav2Vec2ForCTC",
    audio,
    **TEXT,
    conv_dim=(8, 8),
    conv_stride=(5, 4),
    conv_kernel=(10, 4),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
    mask_time_prob=0.0,
)

# Vision and vision-language transformers.
hugging_face("vit", "ViTForImageClassification", pixel_batches, **VISION)
hugging_face("dinov2", "Dinov2Model", lambda: pixels(WHOLE_PATCHES), **dict(VISION, image_size=48))
hugging_face(
    "swin",
    "SwinModel",
    pixel_batches,
    image_size=32,
    patch_size=4,
    embed_dim=8,
    depths=[2, 1],
    num_heads=[2, 2],
    window_size=4,
)
hugging_face(
    "clip",
    "CLIPModel",
    lambda: together(tokens(), pixels([(32, 32)] * 3), [{"return_loss": True}] * 3),
    text_config=TEXT,
    vision_config=VISION,
    projection_dim=8,
)
hugging_face(
    "segformer",
    "SegformerForSemanticSegmentation",
    segmented,
    num_encoder_blocks=2,
    depths=[1, 1],
    sr_ratios=[2, 1],
    hidden_sizes=[8, 16],
    patch_sizes=[7, 3],
    strides=[4, 2],
    num_attention_heads=[1, 2],
    mlp_ratios=[2, 2],
    decoder_hidden_size=8,
    num_labels=3,
)

# Detection.
hugging_face(
    "yolos",
    "YolosForObjectDetection",
    lambda: pixels(WHOLE_PATCHES),
    **dict(VISION, image_size=[48, 48]),
    num_detection_tokens=4,
)
BACKBONE = dict(
    model_type="resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
)
hugging_face(
    "detr",
    "DetrForObjectDetection",
    pixels,
    **SEQ2SEQ,
    num_queries=4,
    backbone_config=dict(BACKBONE, out_features=["stage2"]),
)
hugging_face(
    "deformable_detr",
    "DeformableDetrModel",
    pixels,
    **SEQ2SEQ,
    num_queries=4,
    num_feature_levels=2,
    backbone_config=dict(BACKBONE, out_features=["stage1", "stage2"]),
)

# At 32 pixels its last batch norms see two values each, and eager itself is off by 7e-4.
timm_model("test_efficientnet", sides=((64, 60), (56, 52), (60, 64)))
# It shrinks an image 32 times, without padding.
timm_model("test_convnext", sides=((40, 36), (48, 44), (36, 56)), ls_init_value=1.0)


@architecture
def timm_nfnet():
    model = pytest.importorskip("timm").create_model("test_nfnet")
    return nn.Sequential(model.stem, model.stages[0]), images()


@architecture
def timm_poolformer():
    former = pytest.importorskip("timm.models.metaformer").MetaFormer
    return former(num_classes=5, depths=(1, 1), dims=(8, 16)), images()


@architecture
def timm_mlp_mixer():
    mixer = pytest.importorskip("timm.models.mlp_mixer").MlpMixer
    return mixer(
        num_classes=5, img_size=32, patch_size=8, num_blocks=1, embed_dim=16
    ), image_batches()


@architecture
def torchvision_resnet():
    resnet = pytest.importorskip("torchvision.models.resnet")
    model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=5)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 5)
    return model, images()


@architecture
def torchvision_mobilenet_v2():
    blocks = [[1, 16, 1, 1], [4, 24, 2, 2]]
    models = pytest.importorskip("torchvision.models")
    return models.MobileNetV2(num_classes=5, inverted_residual_setting=blocks), images()


@architecture
def torchvision_densenet():
    models = pytest.importorskip("torchvision.models")
    return models.DenseNet(4, (2, 1), 8, num_classes=5), images()


@architecture
def torchvision_video_resnet():
    video = pytest.importorskip("torchvision.models.video.resnet")
    layers = [video.R2Plus1dStem(), video.BasicBlock(64, 64, video.Conv3DSimple)]
    clips = [(torch.randn(2, 3, frames, 8, 8),) for frames in (4, 3, 6)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1)), clips


@architecture
def torchvision_feature_pyramid():
    ops = pytest.importorskip("torchvision.ops")

    class BoxHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.pyramid = ops.FeaturePyramidNetwork([3, 3], 8)
            self.head = nn.Linear(8 * 3 * 3, 4)

        def forward(self, fine, coarse, boxes):
            features = self.pyramid({"fine": fine, "coarse": coarse})["fine"]
            return self.head(ops.roi_align(features, boxes, 3, sampling_ratio=2).flatten(1))

    boxes = torch.tensor([[0, 1.5, 2, 9, 12], [1, 0, 0, 15, 7.25]])
    sides = ((8, 7), (6, 5), (7, 8))
    fine, coarse = images([(2 * height, 2 * width) for height, width in sides]), images(sides)
    return BoxHead(), [(*a, *b, boxes) for a, b in zip(fine, coarse, strict=True)]


@architecture
def diffusion_unet():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    latents = [torch.randn(2, 4, *sides) for sides in ((12, 10), (10, 14), (14, 12))]
    return model, [(x, torch.tensor([3, 40]), torch.randn(2, 5, 8)) for x in latents]


@architecture
def diffusion_transformer():
    model = pytest.importorskip("diffusers").DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=1, sample_size=8
    )
    model.transformer_blocks[0].norm1.emb.class_embedder.dropout_prob = 0
    return model, [
        (torch.randn(n, 4, 8, 8), torch.randint(50, (n,)), torch.randint(10, (n,))) for n in BATCHES
    ]


@architecture
def lstm_tagger():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 8)
            self.lstm = nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True)
            self.head = nn.Linear(16, 5)

        def forward(self, input_ids):
            return self.head(self.lstm(self.embed(input_ids))[0])

    return Tagger(), ids()


@architecture
def torch_transformer():
    model = nn.Transformer(16, 2, 1, 1, 24, dropout=0.0, batch_first=True)
    return model, [(torch.randn(2, n, 16), torch.randn(2, n - 7, 16)) for n in LENGTHS]
