import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import torch2xla
from torch2xla.capture import attention

aten = torch.ops.aten
needs_compiler = pytest.mark.usefixtures("gpu_compiler")

LLAMA = dict(
    vocab_size=2048,
    hidden_size=512,
    intermediate_size=1024,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
    max_position_embeddings=2**16,
    use_cache=False,
)


def llama(dtype=torch.bfloat16, **changes):
    with torch.device("meta"):
        return hf.LlamaForCausalLM(hf.LlamaConfig(**{**LLAMA, **changes})).to(dtype)


def ids(batch, length):
    return torch.ones(batch, length, dtype=torch.long)


def step_of(model, **options):
    def loss(model, ids, **inputs):
        return model(ids, labels=ids, **inputs).loss

    return torch2xla.train_step(model, torch.optim.AdamW(model.parameters()), loss, **options)


def as_on_cuda(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **settings):
    """The op that attention becomes for CUDA tensors. With no card, torch traces none of them."""
    scale = settings.get("scale")
    if attn_mask is None and q.dtype != torch.float32 and q.shape[2] == k.shape[2]:
        op = aten._scaled_dot_product_flash_attention
        return op(q, k, v, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, q.new_zeros(()), -torch.inf)
        attn_mask = attn_mask.expand(*q.shape[:3], k.shape[2])
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    op = aten._scaled_dot_product_efficient_attention
    return op(q, k, v, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def use_cuda_ops(monkeypatch):
    replacement = {F.scaled_dot_product_attention: as_on_cuda}
    monkeypatch.setattr(attention, "replacements", lambda options: replacement)
