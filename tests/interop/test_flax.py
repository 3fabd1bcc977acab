import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import torch2xla
from tests.helpers import compile_strict, on_xla
from tests.interop.common import array, assert_close, small_convnet, tiny_gpt2


def names(module, kind):
    return {".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(module, kind))}


def test_twenty_steps_in_flax_then_written_back():
    model = small_convnet().append(nn.Dropout(0.1))
    x, y = torch.randn(16, 3, 8, 8), jnp.arange(16) % 2
    before = copy.deepcopy(model.state_dict())
    module = torch2xla.to_flax(model, (x,))
    assert names(module, nnx.Param) == dict(model.named_parameters()).keys()
    assert names(module, nnx.BatchStat) == dict(model.named_buffers()).keys()
    optimizer = nnx.Optimizer(module, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer, x):
        def loss(module):
            return optax.softmax_cross_entropy_with_integer_labels(module(x), y).mean()

        value, grads = nnx.value_and_grad(loss)(module)
        optimizer.update(module, grads)
        return value

    losses = [step(module, optimizer, array(x)) for _ in range(20)]
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    module.eval()
    module.write_back(model)
    assert model[1].num_batches_tracked == 20
    assert_close(module(array(x)), model.eval()(x))


def test_modes_reach_through_a_parent_and_can_differ_by_part():
    class Parent(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(50)).eval()
    parent, x = Parent(torch2xla.to_flax(model, (torch.ones(2, 50),))), jnp.ones((2, 50))
    module = parent.inner
    assert (module(x) == module(x)).all()
    parent.train()
    assert (module(x) != module(x)).any() and module[1].num_batches_tracked[...] == 2
    module[1].eval()
    assert (module(x, rngs=nnx.Rngs(1)) == module(x, rngs=nnx.Rngs(1))).all()
    assert module[1].num_batches_tracked[...] == 2
    view = nnx.view(module, deterministic=True)
    assert (view(x) == view(x)).all() and not model.training


def test_ties_frozen_parameters_and_an_orbax_checkpoint(tmp_path):
    import orbax.checkpoint as ocp

    model, x = tiny_gpt2(), torch.randint(50, (2, 5))
    model.transformer.wpe.requires_grad_(False)
    module = torch2xla.to_flax(model, (x,), {"use_cache": False})
    assert module.lm_head.weight is module.transformer.wte.weight
    assert "transformer.wpe.weight" not in names(module, nnx.Param)
    assert module.transformer.h[0].mlp.c_fc.weight.shape == (16, 64)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(module))
        checkpointer.wait_until_finished()
        other = torch2xla.to_flax(tiny_gpt2(), (x,), {"use_cache": False})
        nnx.update(other, checkpointer.restore(tmp_path / "state", nnx.state(other)))
    # With no dropout to draw, the call changes nothing, so plain jax.jit may close over it.
    out = jax.jit(lambda x: other(x))(array(x))
    assert out.keys() == {"logits"}
    assert_close(out["logits"], model(x).logits)


def test_write_back_refuses_another_model_before_it_writes():
    module = torch2xla.to_flax(nn.Linear(2, 2), (torch.ones(2),))
    other = nn.Linear(2, 2, bias=False)
    before = other.weight.clone()
    with pytest.raises(torch2xla.Error, match="bias"):
        module.write_back(other)
    assert torch.equal(other.weight, before)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)])
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(nnx.relu(self.norm(self.layers[0](x)))))


@pytest.mark.slow
def test_from_flax_matches_flax_in_both_modes():
    net, x = Net(nnx.Rngs(0)), torch.randn(8, 4)
    model = torch2xla.from_flax(net)
    assert dict(model.named_parameters()).keys() == names(net, nnx.Param)
    for _ in range(2):
        out = model(x)
        out.sum().backward()
        grads = nnx.grad(lambda net: net(array(x)).sum())(nnx.clone(net))
        assert_close(net(array(x)), out)
        assert_close(grads["layers"][0]["kernel"][...], model.get_parameter("layers.0.kernel").grad)
        model.zero_grad()
    assert_close(net.norm.mean[...], model.norm.mean)
    net.eval()
    assert_close(net(array(x)), model.eval()(x))
    assert_close(net(array(x)), copy.deepcopy(model)(x))
    assert not torch2xla.from_flax(net).training


def test_a_torch_optimizer_trains_a_flax_module_eagerly_and_compiled():
    x = torch.randn(32, 4)

    def losses(prepare):
        model = torch2xla.from_flax(Net(nnx.Rngs(0)))
        run, optimizer = prepare(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            optimizer.zero_grad()
            loss = (run(x) - x[:, :1]).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    eager = list(losses(lambda model: model))
    with on_xla() as grown:
        compiled = list(losses(compile_strict))
    assert eager[-1] < eager[0] / 2 and grown.xla_calls == 20
    np.testing.assert_allclose(compiled, eager, rtol=1e-4)


def test_from_flax_refuses_other_objects():
    with pytest.raises(torch2xla.Error, match=r"flax\.nnx\.Module"):
        torch2xla.from_flax(nn.Linear(2, 2))
