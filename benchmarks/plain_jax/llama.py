"""Llama, with weights stored inputs first and cuDNN's causal attention."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def weights_of(model: Any, array: Any) -> dict[str, Any]:
    """From a transformers Llama with tied embeddings. `array` converts one tensor."""
    layers = [
        {name.split(".")[-2]: array(weight.t()) for name, weight in layer.named_parameters()}
        for layer in model.model.layers
    ]
    table, norm = model.model.embed_tokens.weight, model.model.norm.weight
    return {"table": array(table), "layers": layers, "norm": array(norm)}


def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    return weight * (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + eps)).astype(
        x.dtype
    )


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def logits(config: Any, attention: Any, weights: dict[str, Any], ids: Array) -> Array:
    x, eps, width = weights["table"][ids], config.rms_norm_eps, config.head_dim
    rates = config.rope_parameters["rope_theta"] ** (-jnp.arange(0, width, 2) / width)
    angles = jnp.arange(ids.shape[1])[:, None, None] * rates
    turn = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    for layer in weights["layers"]:
        h = _rms_norm(x, layer["input_layernorm"], eps)
        q, k, v = ((h @ layer[f"{name}_proj"]).reshape(*ids.shape, -1, width) for name in "qkv")
        h = jax.nn.dot_product_attention(
            _rotated(q, *turn), _rotated(k, *turn), v, is_causal=True, implementation=attention
        )
        x += h.reshape(*ids.shape, -1) @ layer["o_proj"]
        h = _rms_norm(x, layer["post_attention_layernorm"], eps)
        x += (jax.nn.silu(h @ layer["gate_proj"]) * (h @ layer["up_proj"])) @ layer["down_proj"]
    return _rms_norm(x, weights["norm"], eps) @ weights["table"].T
