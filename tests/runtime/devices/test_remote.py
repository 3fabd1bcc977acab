"""`device=`, on a CPU device that stands for one that torch cannot see."""

import copy
import io
import pickle
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import torch2xla
from tests.helpers import compile_strict, counted, on_xla
from tests.training.loops import (
    Twins,
    adamw,
    assert_unchanged,
    batches,
    classify,
    mlp,
    sgd,
    snapshot,
    tiny_llama,
)
from torch2xla.compiler import executable
from torch2xla.errors import FallbackWarning
from torch2xla.runtime.devices import transfer
from torch2xla.runtime.weights import residence


def arrays_of(tensor):
    return [resident.array for resident in residence.residents(tensor).values()]


def test_weights_are_sent_once_and_again_after_an_edit(remote, traffic):
    model, x = mlp(), torch.randn(8, 32)
    fast = compile_strict(model, device=remote)
    with torch.no_grad(), on_xla():
        fast(x)
        assert arrays_of(model[0].weight)[0].devices() == {remote}
        traffic.clear()
        torch.testing.assert_close(fast(x), model(x))
        assert (traffic.sent, traffic.received) == ([x.nbytes], [8 * 3 * 4])

        model[0].weight[0] += 1
        model[2].bias.data = torch.ones(3)
        x.numpy()[:] += 1
        torch.testing.assert_close(fast(x), model(x))
        model[0].bias.data.add_(1)  # no version count sees this
        torch2xla.sync(model)
        torch.testing.assert_close(fast(x), model(x))


def test_dtypes_strides_and_input_mutation(remote):
    def fn(x, half, big):
        x.add_(1)
        return x.t() * 2, half + 1, big + 1, x > 1, x[:0] * 2, torch.complex(x, x)

    def inputs():
        return torch.arange(12.0).view(3, 4)[:, ::2], torch.ones(2).bfloat16(), torch.tensor(2**40)

    ours, theirs = inputs(), inputs()
    with on_xla():
        actual = compile_strict(fn, device=remote)(*ours)
    torch.testing.assert_close((actual, ours), (fn(*theirs), theirs), check_stride=True)


def test_saved_activations_stay_on_the_device(remote, traffic):
    model = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(32), mlp(), nn.ReLU())
    reference, x = copy.deepcopy(model), torch.randn(10, 50, 32)
    fast = compile_strict(lambda x: model(x).square().mean(), device=remote)
    optimizers = [torch.optim.Adam(m.parameters(), fused=True) for m in (model, reference)]
    for _ in range(2):
        traffic.clear()
        with on_xla():
            fast(x).backward()
        reference(x).square().mean().backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))
        assert max(traffic.received) == model[2][0].weight.nbytes
        assert {size for size in traffic.sent if size > max(traffic.received)} == {x.nbytes}
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        fast(x).backward()
    reference(x).square().mean().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))
    torch.testing.assert_close(model[1].running_mean, reference[1].running_mean)


def test_an_op_in_pytorch_gets_real_values(remote):
    def fn(x):
        return x.sin()[x.cos() > 0.5].exp().sum()

    x = torch.randn(20, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compile_strict(fn, device=remote, strict=False)
        with pytest.warns(FallbackWarning):
            actual = torch.autograd.grad(fast(x), x)
    torch.testing.assert_close(actual, torch.autograd.grad(fn(x), x))


def test_a_warm_training_step_moves_no_weight(remote, traffic):
    model = nn.Sequential(nn.BatchNorm1d(32), mlp())
    twins = Twins(model, sgd, options={"device": remote}, accumulate=2)
    twins.run(batches(2))
    for x, y in batches(4):
        traffic.clear()
        with jax.transfer_guard("disallow"):  # so no copy goes uncounted
            loss = twins.step(x, y)
        twins.close(loss, twins.eager(x, y))
        assert sorted(size for size in traffic.sent if size > 16) == [y.nbytes, x.nbytes]
        assert max(traffic.received) == 4
    twins.assert_same_state()


def saved_and_loaded(model):
    stream = io.BytesIO()
    torch.save(model, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def test_every_use_in_pytorch_fetches_first(remote):
    twins = Twins(mlp(), adamw, options={"device": remote})
    x = torch.randn(8, 32)

    def synced(model):
        torch2xla.sync(model)
        return model[0].weight

    uses = [
        synced,
        lambda model: model(x),
        lambda model: model[2].state_dict(),
        lambda model: copy.deepcopy(model)[0].weight,
        lambda model: saved_and_loaded(model)[0].weight,
        lambda model: pickle.loads(pickle.dumps(model))[0].weight,
        lambda model: torch2xla.unwrap(copy.deepcopy(torch2xla.wrap(model)))[0].weight,
        lambda model: model.double()[0].weight.float() + 0 * model.float()[0].weight,
        lambda model: model[2].share_memory().weight,
        lambda model: compile_strict(model)(x),
        lambda model: torch2xla.wrap(model, device=remote)(x),
    ]
    for use in uses:
        [batch] = batches(1)
        twins.close(twins.step(*batch), twins.eager(*batch))
        with torch.no_grad():
            twins.close(*map(use, twins.models))
    twins.step(*batch), twins.eager(*batch)
    torch2xla.sync(twins.optimizers[0])
    twins.close(*(list(optimizer.state.values()) for optimizer in twins.optimizers))


def descending(model, remote):
    """A step that takes a quarter off each weight, which starts as one."""
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.25, momentum=1e-30)
    step = torch2xla.train_step(model, optimizer, lambda m, x: m(x).sum(), device=remote)
    return optimizer, lambda: step(torch.ones(2))


def test_every_other_route_raises_until_sync(remote):
    model = nn.Linear(2, 1, bias=False)
    earlier, (optimizer, step) = model.state_dict(), descending(model, remote)
    routes = [
        lambda: model.weight + 0,
        lambda: earlier["weight"].clone(),
        lambda: model.weight.detach().numpy(),
        lambda: model.weight.tolist(),
        lambda: torch.from_dlpack(model.weight.data),
        lambda: pickle.loads(pickle.dumps(model.weight)),
        lambda: nn.utils.parameters_to_vector(model.parameters()),
        lambda: torch.compile(model, backend="aot_eager")(torch.eye(2)),
        lambda: torch.export.export(model, (torch.eye(2),)).state_dict["weight"] + 0,
        lambda: optimizer.state[model.weight]["momentum_buffer"] / 2,
        lambda: copy.deepcopy(optimizer).param_groups[0]["params"][0],
    ]
    with on_xla():
        step(), step()
    for route in routes:
        with pytest.raises(RuntimeError, match=r"torch2xla\.sync\(model\)"):
            route()
    torch2xla.sync(optimizer)
    for route in routes:
        assert torch.as_tensor(route()).flatten().tolist() == [0.5, 0.5]


@pytest.mark.parametrize("memory", ["viewed", "lent", "shared"])
def test_memory_that_others_can_read_is_written_at_each_step(remote, memory):
    model = nn.Linear(2, 1, bias=False)
    if memory == "lent":
        array = np.zeros((1, 2), np.float32)
        model.weight = nn.Parameter(torch.from_numpy(array))
    else:
        array = (model.share_memory() if memory == "shared" else model).weight.detach().numpy()
    _, step = descending(model, remote)
    with on_xla():
        for expected in (0.75, 0.5):
            step()
            assert (array == expected).all()


def test_a_conversion_keeps_the_training_and_a_copy_converts_itself(remote):
    model = nn.Linear(2, 1, bias=False)
    _, step = descending(model, remote)
    with on_xla():
        step()
    twin, fast = copy.deepcopy(model), torch2xla.wrap(model)
    with on_xla():
        step()
    assert twin.double() is twin and model.weight.dtype == torch.float32
    assert fast.half() is fast and model.weight.eq(0.5).all() and twin.weight.eq(0.75).all()


def test_a_mapped_checkpoint_trains_on_the_device_and_serves_new_sizes(remote, traffic, tmp_path):
    twins = Twins(mlp(), sgd, options={"device": remote})
    save_file(twins.models[0].state_dict(), tmp_path / "weights")
    for name, tensor in load_file(tmp_path / "weights").items():
        twins.models[0].get_parameter(name).data = tensor
    del tensor
    fast = torch2xla.wrap(twins.models[0], device=remote)
    with on_xla():
        for rows in (8, 8, 5):
            x, y = torch.randn(rows, 32), torch.randint(3, (rows,))
            twins.close(twins.step(x, y), twins.eager(x, y))
            with torch.no_grad():
                twins.close(fast(x), twins.models[1](x))
    assert set(traffic.received) <= {4, 8 * 3 * 4}


def test_loads_edits_and_failed_steps(remote):
    twins = Twins(mlp(), adamw, options={"device": remote})
    [(x, y)] = batches(1)
    twins.step(x, y), twins.eager(x, y)
    for model in twins.models:
        model.load_state_dict({"2.bias": torch.ones(3)}, strict=False)
    twins.step(x, y), twins.eager(x, y)
    with pytest.raises(RuntimeError, match=r"torch2xla\.sync\(model\)"):
        nn.init.ones_(twins.models[0][0].bias)
    twins.step(x, y), twins.eager(x, y)
    with pytest.raises(IndexError):
        twins.step(x, y + 5)
    twins.assert_same_state()
    before = snapshot(twins.models[0], twins.optimizers[0])
    with pytest.raises(IndexError):
        twins.step(x, y + 5)
    assert_unchanged(twins.models[0], twins.optimizers[0], before)
    twins.run(batches(2))


def test_a_decode_step_moves_no_weight_and_no_cache(remote, traffic):
    model, prompt = tiny_llama(hidden_size=64).eval(), torch.randint(3, 64, (1, 5))
    fast = torch2xla.wrap(model, device=remote, strict=True, cache_dir=False)
    steps = []

    def after_each_token(ids, scores):  # Python between tokens makes each one a call
        steps.append([*traffic.sent, *traffic.received])
        traffic.clear()
        return scores

    settings = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    with on_xla():
        tokens = fast.generate(prompt, logits_processor=[after_each_token], **settings)
    assert torch.equal(tokens, model.generate(prompt, **settings))
    smallest_cache = 5 * 64 * 4
    assert len(steps) == 6 and all(0 < sum(sizes) < 2 * smallest_cache for sizes in steps[2:])


@pytest.mark.slow
def test_a_cache_on_the_device_is_fetched_for_beams_growth_and_a_second_turn(remote, monkeypatch):
    monkeypatch.setattr("torch2xla.generation.cache.MAX_RESERVED", 2)
    model = tiny_llama(num_hidden_layers=1, max_position_embeddings=256).eval()
    fast, prompt = torch2xla.wrap(model, device=remote), torch.randint(3, 64, (1, 124))
    settings = {"min_new_tokens": 8, "max_new_tokens": 8, "return_dict_in_generate": True}
    for beams in (1, 2):
        with on_xla():
            actual = fast.generate(prompt, num_beams=beams, **settings)
        expected = model.generate(prompt, num_beams=beams, **settings)
        assert torch.equal(actual.sequences, expected.sequences)
        torch.testing.assert_close(*(x.past_key_values.layers[0].keys for x in (actual, expected)))


@pytest.mark.slow
def test_pytorch_sees_the_cache_after_a_graph_break(remote, monkeypatch):
    model, prompt = tiny_llama(num_hidden_layers=1).eval(), torch.randint(3, 64, (1, 5))
    attend = torch.compiler.disable(ALL_ATTENTION_FUNCTIONS["sdpa"])
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
    settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with on_xla():
        actual = torch2xla.wrap(model, device=remote).generate(prompt, **settings)
    torch.testing.assert_close(actual.logits, model.generate(prompt, **settings).logits)


@pytest.mark.parametrize("name", ["tpu", "cuda"])
def test_a_missing_device_is_an_error(name):
    if jax.default_backend() != "cpu":
        pytest.skip("this machine has an accelerator")
    model = mlp()
    with pytest.raises(torch2xla.Error, match=rf"torch2xla\[{name}\]"):
        torch.compile(model, backend="xla_jax", options={"device": name})(torch.ones(32))
    with pytest.raises(torch2xla.Error, match=rf"torch2xla\[{name}\]"):
        torch2xla.train_step(model, sgd(model), classify, device=name)


def test_the_host_waits_only_for_what_it_fetches(remote, monkeypatch):
    waited, wait = [], transfer.wait
    monkeypatch.setattr(transfer, "wait", lambda array: waited.append(array.shape) or wait(array))
    model, x = mlp(), torch.randn(4, 32)
    with on_xla():
        out = torch2xla.wrap(model, device=remote, strict=True)(x)
    torch.testing.assert_close(out, model(x))
    assert waited == [out.shape]  # and none of the activations saved for the backward pass


def test_a_failure_that_surfaces_in_a_result_is_explained(remote, monkeypatch):
    monkeypatch.setattr(transfer, "wait", mock.Mock(side_effect=RuntimeError("it went away")))
    with pytest.raises(torch2xla.Error, match=r"went away.*No state was changed"):
        torch2xla.wrap(torch.sin, device=remote)(torch.ones(3))


def test_an_op_is_blamed_on_the_device_that_refused_it(remote, monkeypatch):
    compile_lowered = executable._compile

    def refusing(lowered, job):
        if job.shardings is not None and "stablehlo.cosine" in lowered[0].as_text():
            raise RuntimeError("no cosine here")
        return compile_lowered(lowered, job)

    monkeypatch.setattr(executable, "_compile", refusing)
    fast, x = torch2xla.wrap(lambda x: x.sin().cos().exp(), device=remote), torch.randn(3)
    with pytest.warns(torch2xla.FallbackWarning, match=r"aten\.cos"), counted() as grown:
        torch.testing.assert_close(fast(x), x.sin().cos().exp())
    assert grown.xla_calls == 2


def test_verify(remote):
    twins = Twins(nn.Linear(32, 3), sgd, options={"device": remote, "verify": True})
    twins.run(batches(2))


def test_sync_wants_a_model_or_an_optimizer():
    with pytest.raises(torch2xla.Error, match="got a Tensor"):
        torch2xla.sync(torch.ones(1))


@pytest.mark.slow
def test_quantized_weights_stay_on_the_device(remote, traffic):
    quantization = pytest.importorskip("torchao.quantization")
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32)).eval(), torch.randn(2, 64)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    fast = torch2xla.wrap(model, device=remote, strict=True, cache_dir=False)
    with torch.no_grad(), on_xla():
        fast(x)
        traffic.clear()
        torch.testing.assert_close(fast(x), model(x))
    assert traffic.sent == [x.nbytes]
