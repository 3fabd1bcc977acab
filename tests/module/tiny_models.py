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
_CONFIGS = {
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
    "mamba": {**_TOKENS, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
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
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompts(*lengths, side="left", seed=0):
    """A padded batch, as a tokenizer gives it."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask}
