import copy
from collections import Counter

import jax
import pytest
import torch
from jax.sharding import PartitionSpec as P

import torch2xla
from tests.helpers import compile_strict, on_xla
from tests.training.loops import Twins, batches, classify, language_loss, mlp, sgd, tiny_llama
from torch2xla.runtime.weights import residence

TENSOR_PARALLEL = {
    r"[qkv]_proj|gate_proj|up_proj": P("model", None),
    "*.o_proj.weight": P(None, "model"),
    "down_proj": P(None, "model"),
    "embed_tokens": P("model", None),
}


def mesh_of(**axes):
    return jax.make_mesh(tuple(axes.values()), tuple(axes), devices=jax.devices("cpu"))


def largest_share(tensors):
    """The most that one device holds of the tensors."""
    held = Counter()
    for tensor in tensors:
        for resident in residence.residents(tensor).values():
            for shard in resident.array.addressable_shards:
                held[shard.device] += shard.data.nbytes
    assert len(held) == 8
    return max(held.values()) / sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize(
    ("axes", "shardings", "share"),
    [
        pytest.param({"data": 8}, "data", 1.0, marks=pytest.mark.slow),
        ({"data": 8}, "fsdp", 0.125),
        pytest.param({"data": 2, "model": 4}, TENSOR_PARALLEL, 0.36, marks=pytest.mark.slow),
    ],
)
def test_a_llama_trains_as_in_eager(axes, shardings, share):
    def adamw(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6)

    options = {"mesh": mesh_of(**axes), "shardings": shardings}
    twins = Twins(tiny_llama(), adamw, language_loss, options, max_grad_norm=1.0)
    grown = twins.run([(torch.randint(64, (8, 6)),) for _ in range(20)])
    assert (grown.xla_compiles, grown.xla_calls) == (1, 20)
    state = twins.optimizers[0].state
    tensors = [*state, *(t for of_one in state.values() for t in of_one.values() if t.ndim)]
    assert largest_share(tensors) == pytest.approx(share, abs=0.01)


def test_tensor_parallel_generate():
    model, prompt = tiny_llama().eval(), torch.randint(3, 64, (2, 5))
    fast = torch2xla.wrap(
        model, mesh=mesh_of(model=8), shardings=TENSOR_PARALLEL, strict=True, cache_dir=False
    )
    settings = {"max_new_tokens": 12, "do_sample": False}
    with on_xla():
        tokens = fast.generate(prompt, **settings)
    assert torch.equal(tokens, model.generate(prompt, **settings))
    assert largest_share([model.model.layers[0].mlp.up_proj.weight]) == 0.125


@pytest.mark.parametrize(
    ("shardings", "share"), [("data", 1), ("fsdp", 0.125), ({"0.weight": P("all")}, 0.125)]
)
def test_the_backend_with_gradients_and_the_disk_cache(shardings, share, tmp_path):
    [(x, y)] = batches(1)
    for is_warm in (False, True):
        torch.compiler.reset()
        model = mlp()
        reference = copy.deepcopy(model)
        fast = compile_strict(model, mesh=mesh_of(all=8), shardings=shardings, cache_dir=tmp_path)
        with on_xla() as grown:
            classify(fast, x, y).backward()
        classify(reference, x, y).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))
        assert largest_share([model[0].weight]) == share
        assert grown.cache_hits == 2 * is_warm


def test_patterns_use_the_whole_models_names_after_a_graph_break():
    class Broken(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = mlp(), torch.nn.Linear(3, 8)

        def forward(self, x):
            x = self.first(x)
            torch._dynamo.graph_break()
            return self.second(x)

    model, x = Broken(), torch.randn(2, 32)
    shardings = {"first.0.weight": P("all"), "second": P("all")}
    fast = compile_strict(model, fullgraph=False, mesh=mesh_of(all=8), shardings=shardings)
    with torch.no_grad(), on_xla():
        torch.testing.assert_close(fast(x), model(x))
    assert largest_share([model.first[0].weight, model.second.weight]) == 0.125


@pytest.mark.parametrize(
    ("shardings", "message"),
    [
        ({"attention": P("all")}, "'attention' in shardings matches no"),
        ({"2.weight": P("all")}, r"2\.weight \[3, 40\], and 3 does not divide among 8"),
        ({"0": P(None, "all")}, r"0\.bias \[40\], which has fewer"),
        ({"0.weight": P("model")}, "only the mesh's axes"),
        ({"0.weight": "all"}, "PartitionSpec"),
        ("data", "batch of 6 .* does not divide among the 8"),
    ],
)
def test_shardings_that_do_not_fit(shardings, message):
    model, [(x, y)] = mlp(), batches(1, 6)
    options = {"mesh": mesh_of(all=8), "shardings": shardings}
    with pytest.raises(torch2xla.Error, match=message):
        compile_strict(model, **options)(x)
    with pytest.raises(torch2xla.Error, match=message):
        torch2xla.train_step(model, sgd(model), classify, **options)(x, y)
