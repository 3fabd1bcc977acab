"""The halves of JAX's attention kernels. Its public forms rerun the forward for a backward."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as cudnn

__all__ = ["cudnn"]

# Newer than JAX 0.10.
_SCORE_MOD: dict[str, Any] = (
    {"score_mod_args": (), "score_mod": None}
    if "score_mod" in inspect.signature(cudnn._dot_product_attention_fwd_impl).parameters
    else {}
)


def _mask_type(causal: bool) -> Any:
    return cudnn.MaskType.CAUSAL if causal else cudnn.MaskType.NO_MASK


def _cudnn_arguments(query: Array, bias: Array | None, causal: bool, scale: float) -> Any:
    absent = jnp.zeros(0, query.dtype)
    unused = ("q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets", "page_table_k", "page_table_v")
    return {
        **dict.fromkeys(unused, absent),
        **_SCORE_MOD,
        "bias": absent if bias is None else bias,
        "variadic_args": (bias is not None, False),  # a bias, and no gradient for it
        "mask_type": _mask_type(causal),
        "layout": cudnn.AttentionLayout.BTNH.value,
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "sliding_window_length": None,
    }


def cudnn_forward(query: Array, key: Array, value: Array, *settings: Any) -> Any:
    """Over (batch, position, head, feature). `settings` are the bias, causal and the scale.

    This is below JAX's own partitioning rule, whose callback would keep a program out of the cache.
    """
    others = _cudnn_arguments(query, *settings)
    return cudnn._dot_product_attention_fwd_impl(query, key, value, **others, is_training=True)


def cudnn_backward(*arguments: Any) -> Any:
    grad, query, key, value, out, logsumexp, *settings = arguments
    saved = {"activation": logsumexp, "fwd_output": out, "grad_output": grad}
    others = _cudnn_arguments(query, *settings)
    return cudnn._dot_product_attention_bwd_impl(query, key, value, **others, **saved)


def cudnn_under_jax(*arguments: Any) -> Any:
    """The forward for `grad` and `vmap`. jax.nn's form rounds the log-sum-exp to 16 bits."""
    *arrays, causal, scale = arguments
    return cudnn.dot_product_attention(
        *arrays, scale=scale, mask_type=_mask_type(causal), return_residual=True
    )


@contextmanager
def _pallas(tile: int) -> Iterator[tuple[Any, Any]]:
    """The module, which is slow to import, and its block sizes."""
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    names = inspect.signature(flash.BlockSizes).parameters
    # The kernel's indices have to be 32 bits wide, and its bfloat16 products take no precision.
    with jax.enable_x64(False), jax.default_matmul_precision("default"):
        yield flash, flash.BlockSizes(**{**dict.fromkeys(names, tile), "block_b": 1})


def pallas_forward(operands: Sequence[Array], causal: bool, scale: float, tile: int) -> Any:
    """The output, and each row's sum of exponentials and peak."""
    with _pallas(tile) as (flash, sizes):
        return flash._flash_attention(*operands, None, None, True, causal, scale, sizes, False)


def pallas_backward(
    grad: Array, operands: Any, saved: Any, causal: bool, scale: float, tile: int
) -> Any:
    with _pallas(tile) as (flash, sizes):
        kept = (*operands, None, None, *saved)
        return flash._flash_attention_bwd(False, causal, scale, sizes, False, kept, grad)[:3]
