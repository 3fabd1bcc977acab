"""ResNet with bottleneck blocks: channels last, and weights in the order that cuDNN reads."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

EPS, MOMENTUM = 1e-5, 0.1
Tree = dict[str, Any]


def weights_of(model: Any, array: Any) -> tuple[Tree, Tree]:
    """The weights and running statistics of a transformers ResNet. `array` converts one tensor."""
    weights = {"head": tuple(array(weight.t()) for weight in model.classifier.parameters())}
    statistics = {}
    for name, module in model.resnet.named_modules():
        if hasattr(module, "convolution"):
            kernel, norm = module.convolution.weight.permute(0, 2, 3, 1), module.normalization
            weights[name] = tuple(map(array, (kernel, norm.weight, norm.bias)))
            statistics[name] = array(norm.running_mean), array(norm.running_var)
    return weights, statistics


def logits(
    config: Any, trains: bool, weights: Tree, statistics: Tree, images: Array
) -> tuple[Array, Tree]:
    """With the new running statistics, if it trains."""
    updated = {}

    def layer(name: str, x: Array, stride: int = 1) -> Array:
        kernel, scale, shift = weights[name]
        padding = [(kernel.shape[1] // 2,) * 2] * 2
        x = lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "OHWI", "NHWC")
        ).astype(jnp.float32)
        mean, variance = (old.astype(jnp.float32) for old in statistics[name])
        if trains:  # in one pass, as Flax does
            mean = x.mean((0, 1, 2))
            variance = jnp.maximum((x**2).mean((0, 1, 2)) - mean**2, 0)
            updated[name] = tuple(
                (old + MOMENTUM * (new - old)).astype(old.dtype)
                for old, new in zip(statistics[name], (mean, variance), strict=True)
            )
        return ((x - mean) * (lax.rsqrt(variance + EPS) * scale) + shift).astype(kernel.dtype)

    x = jax.nn.relu(layer("embedder.embedder", images, 2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage, depth in enumerate(config.depths):
        for block in range(depth):
            name, stride = f"encoder.stages.{stage}.layers.{block}", 1 + (stage > 0 and block == 0)
            h = jax.nn.relu(layer(f"{name}.layer.0", x))
            h = jax.nn.relu(layer(f"{name}.layer.1", h, stride))
            x = layer(f"{name}.shortcut", x, stride) if block == 0 else x
            x = jax.nn.relu(x + layer(f"{name}.layer.2", h))
    return x.mean((1, 2)) @ weights["head"][0] + weights["head"][1], updated
