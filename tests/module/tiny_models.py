"""Hugging Face models small enough to compile in a second or two."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY = 97
PAD, EOS = 0, 1

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": 2}
# Large weights make the next token depend on the whole context, so a wrong mask changes it.
_DECODER = {
    **_TOKENS,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
_GROUPED = {**_DECODER, "intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
_SEQ2SEQ = {
    **_TOKENS,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
    "decoder_start_token_id": 2,
    "init_std": 0.5,
}
_HYBRID = {**_GROUPED, "num_hidden_layers": 2}
_MAMBA = {**_TOKENS, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
_MAMBA |= {"use_bias": True, "initializer_range": 0.3, "tie_word_embeddings": False}
_SSD = {**_HYBRID, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
_SSD |= {"mamba_proj_bias": True}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_ALTERNATING = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {
    **_HYBRID,
    **_ALTERNATING,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_ZAMBA = {
    **_DECODER,
    **{"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    **{"intermediate_size": 32, "num_key_value_heads": 4, "mamba_d_state": 4, "n_mamba_heads": 2},
}
# State-space and hybrid models, with every bias that they can have.
RECURRENT = {
    **dict.fromkeys(("mamba", "falcon_mamba"), _MAMBA),
    "mamba2": {**_MAMBA, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
    "jamba": {
        **_HYBRID,
        **{"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 3},
        **{"mamba_d_state": 4, "mamba_proj_bias": True},
    },
    "bamba": {**_SSD, "attn_layer_indices": [1]},
    "falcon_h1": {**_SSD, "mamba_d_ssm": 32},
    "granitemoehybrid": {
        **_SSD,
        "layer_types": ["full_attention", "linear_attention"],
        **{"num_local_experts": 3, "shared_intermediate_size": 16},
    },
    "nemotron_h": {
        **_GROUPED,
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        **{"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 4},
        **{"num_hidden_layers": 3, "chunk_size": 8, "use_bias": True},
    },
    "zamba": {**_ZAMBA, "mamba_proj_bias": True},
    "zamba2": {**_ZAMBA, "chunk_size": 8, "add_bias_linear": True, "use_mem_rope": True},
    "lfm2": {**_HYBRID, "layer_types": ["conv", "full_attention"], "conv_bias": True},
    "qwen3_next": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 8},
    **dict.fromkeys(("qwen3_5_text", "olmo_hybrid"), _DELTA),
    "lfm3": {
        **_HYBRID,
        **{"num_hidden_layers": 3, "sliding_window": 6, "conv_bias": True},
        "layer_types": ["conv", "sliding_attention", "full_attention"],
    },
    "kimi_linear": {
        **_DECODER,
        **_ALTERNATING,
        **{"num_hidden_layers": 2, "num_key_value_heads": 4, "mlp_layer_types": ["dense"] * 2},
        **dict.fromkeys(("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
        **{"intermediate_size": 32, "linear_head_dim": 8, "linear_num_heads": 2},
    },
    "zaya": {
        **_HYBRID,
        **_EXPERTS,
        **{"layer_types": ["hybrid", "hybrid_sliding"], "sliding_window": 6},
        **{"num_experts_per_tok": 1, "router_hidden_size": 8},
    },
}
_CONFIGS = {
    **RECURRENT,
    **dict.fromkeys(("gpt2", "bloom", "falcon", "gpt_bigcode"), _DECODER),
    **dict.fromkeys(("llama", "qwen2", "qwen3", "phi3", "gemma2"), _GROUPED),
    "gpt_neox": {**_DECODER, "intermediate_size": 32},
    "gptj": {**_DECODER, "rotary_dim": 4},
    "opt": {**_DECODER, "ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3},
    "mistral": {**_GROUPED, "sliding_window": 6},
    "mixtral": {**_GROUPED, "num_local_experts": 3},
    "gemma3_text": {
        **_GROUPED,
        "num_hidden_layers": 2,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gpt_neo": {**_DECODER, "attention_types": [[["global"], 1]]},
    "t5": {
        **_TOKENS,
        **{"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
        **{"decoder_start_token_id": PAD, "initializer_factor": 3.0},
    },
    "bart": {**_SEQ2SEQ, "max_position_embeddings": 48, "forced_eos_token_id": EOS},
    "marian": {**_SEQ2SEQ, "decoder_vocab_size": VOCABULARY},
    "whisper": {
        **_SEQ2SEQ,
        **{"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 40},
        **{"suppress_tokens": [5, 6], "begin_suppress_tokens": [7]},
    },
}


def tiny(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**_CONFIGS[kind], **changes})
    if kind == "whisper":
        return transformers.WhisperForConditionalGeneration(config).eval()
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if kind in RECURRENT and name.endswith(".bias") and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.3)  # or padding could not leak through it
    return model


def prompts(*lengths, side="left", seed=0):
    """A padded batch, as a tokenizer gives it."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask}
