"""Four times the length needs at most five times the temporaries."""

import pytest
import torch
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from torch.nn.attention import flex_attention as flex

import torch2xla
from tests.gpu_compile.common import ids, llama, needs_compiler, step_of, use_cuda_ops

pytestmark = [needs_compiler, pytest.mark.slow]

LENGTHS = (4096, 16384)
BY_HEAD = {"[qkv]_proj|gate_proj|up_proj": P("model", None), "o_proj|down_proj": P(None, "model")}
# The model's settings, the batch, the options, and the form that attention should take.
ROUTES = {
    "device": ({}, 2, {}, "cudnn_in_blocks"),
    "no_mask": ({"use_cache": True}, 2, {}, "cudnn"),
    "cuda_ops": ({}, 2, {}, "cudnn_in_blocks"),
    "padded": ({}, 2, {"dynamic": True}, "cudnn_in_blocks"),
    "fsdp": ({}, 8, {"count": 8, "shardings": "fsdp"}, "cudnn_in_blocks"),
    "by_head": (
        *({}, 4),
        {"mesh": AbstractMesh((2, 2), ("data", "model")), "shardings": BY_HEAD},
        "cudnn_in_blocks",
    ),
    "float32": ({"dtype": torch.float32}, 2, {}, "blocks"),
    "dropout": ({"attention_dropout": 0.1}, 2, {}, "blocks"),
}


def assert_linear(plans, form, count, record_property):
    short, long = (plan.temporary_bytes for plan in plans)
    record_property("megabytes", (short // 10**6, long // 10**6))
    assert long <= 5 * short
    assert all(plan.attention == {form: count} for plan in plans)


@pytest.mark.parametrize(
    ("route", "trains"),
    [
        (route, trains)
        for route in ROUTES
        for trains in (False, True)
        if trains or route != "dropout"
    ],
)
def test_a_llama(route, trains, monkeypatch, record_property):
    settings, batch, options, form = ROUTES[route]
    if route == "cuda_ops":
        use_cuda_ops(monkeypatch)
    model, plans = llama(**settings).train(trains), []
    for length in LENGTHS:
        tokens = ids(batch, length - 50 * (route == "padded"))
        with torch.set_grad_enabled(trains):
            target = step_of(model) if trains else model
            plans.append(torch2xla.plan(target, (tokens,), strict=True, **options))
    assert_linear(plans, form, 4 if trains else 2, record_property)


def test_flex_attention(monkeypatch, record_property):
    # torch allows gradients only on accelerators, though it traces them the same anywhere.
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)

    def attend(q):
        return flex.flex_attention(q, q, q, lambda score, b, h, row, key: score + (key - row) / 64)

    queries = (torch.empty(2, 8, n, 64, device="meta", requires_grad=True) for n in LENGTHS)
    plans = [torch2xla.plan(attend, (q,), strict=True) for q in queries]
    assert_linear(plans, "blocks", 2, record_property)


# transformers' layers set Python state.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_checkpointing_saves_memory_in_a_step(record_property):
    def temporaries(recomputes):
        model = llama(num_hidden_layers=4, vocab_size=256)
        if recomputes:
            model.gradient_checkpointing_enable()
            model.disable_input_require_grads()
        return torch2xla.plan(step_of(model), (ids(16, 1024),), strict=True).temporary_bytes

    kept, recomputed = temporaries(False), temporaries(True)
    record_property("megabytes", (kept // 10**6, recomputed // 10**6))
    assert recomputed < 0.6 * kept
