"""These tests use XLA's real GPU compiler, which JAX's CUDA plugin runs with no card."""

import importlib.util
import os

import pytest

HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))


@pytest.fixture
def gpu_compiler():
    if not HAS_PLUGIN:
        reason = "needs JAX's CUDA plugin, which `make test-gpu-compile` installs"
        (pytest.fail if os.environ.get("NEEDS_GPU_COMPILER") else pytest.skip)(reason)
