import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn

import torch2xla
from tests.interop.common import (
    Fn,
    array,
    assert_close,
    gradient_error,
    small_convnet,
    tiny_bert,
    tiny_gpt2,
)
from torch2xla.converters import TABLE


def ids(*shape):
    return torch.randint(1, 50, shape)


def hidden(out):
    return out["last_hidden_state"]


def logits(out):
    return out["logits"]


def test_bert_has_torchs_gradients_and_takes_new_shapes_and_keywords():
    model, x = tiny_bert(), ids(2, 5)
    fn, params, buffers = torch2xla.to_jax(model, (x,))
    assert gradient_error(model, fn, params, buffers, (x,), hidden) < 1e-3

    x, mask = ids(3, 7), torch.tensor([[1] * n + [0] * (7 - n) for n in (7, 4, 2)])
    out, _ = jax.jit(fn)(params, buffers, array(x), attention_mask=array(mask))
    assert type(out) is dict and not jax.config.jax_enable_x64
    assert_close(hidden(out), hidden(model(x, attention_mask=mask)))


@pytest.mark.slow
def test_gpt2_keeps_tied_weights_as_one_and_returns_its_cache_as_tuples():
    model, x = tiny_gpt2(), ids(2, 5)
    fn, params, buffers = torch2xla.to_jax(model, (x,))
    assert "lm_head.weight" not in params
    assert gradient_error(model, fn, params, buffers, (x,), logits) < 1e-3
    name, cache = [*model(x).items()][1]
    ((keys, _),) = fn(params, buffers, array(x))[0][name]
    assert_close(keys, cache.layers[0].keys)


def test_batch_norm_returns_updated_buffers_and_leaves_the_model_alone():
    model, x = small_convnet(), torch.randn(4, 3, 8, 8)
    fn, params, buffers = torch2xla.to_jax(model, (x,))
    out, updated = fn(params, buffers, array(x))
    assert model[1].num_batches_tracked == 0 and buffers["1.num_batches_tracked"] == 0
    assert_close(out, model(x))
    for name, buffer in model.named_buffers():
        assert_close(updated[name], buffer)
    assert gradient_error(model, fn, params, buffers, (x,)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "gpt2", "resnet18"])
def test_full_size_gradients(name):
    if name == "bert":
        model, x, pick = transformers.BertModel(transformers.BertConfig()), ids(2, 16), hidden
    elif name == "gpt2":
        model, x, pick = transformers.GPT2LMHeadModel(transformers.GPT2Config()), ids(2, 16), logits
    else:
        import torchvision

        model, x, pick = torchvision.models.resnet18(), torch.randn(2, 3, 64, 64), lambda out: out
    error = gradient_error(model.eval(), *torch2xla.to_jax(model, (x,)), (x,), pick)
    print(f"{name}: relative error {error:.1e}")
    assert error < 1e-3


def test_weights_that_were_trained_on_another_device_are_fetched_first():
    model, x = nn.Linear(4, 1, bias=False), torch.ones(1, 4)
    expected = model.weight.detach() - 2
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = torch2xla.train_step(model, optimizer, lambda m: m(x).sum(), device=jax.devices()[1])
    step(), step()
    assert_close(torch2xla.to_jax(model, (x,))[1]["weight"], expected)


def test_later_changes_to_the_model_do_not_reach_the_function():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval(), torch.randn(3, 4)
    expected = model(x)
    fn, params, buffers = torch2xla.to_jax(model, (x[:2],))
    model.train()[0].weight.data.zero_()
    assert_close(fn(params, buffers, array(x))[0], expected)
    assert model.training and type(model[0].weight) is nn.Parameter


def test_reassigned_buffers_are_returned_and_attributes_are_not_left_behind():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))
            self.offset, self.table = torch.ones(2), None

        def forward(self, x):
            self.count = self.count + 0.5
            self.count.data = self.count + 0.5
            if self.table is None:
                self.table, self.length = torch.full((2,), 2.0), 2
            return x * self.table * self.count + self.offset

    model = Counter()
    fn, params, buffers = torch2xla.to_jax(model, (torch.ones(2),))
    for count in (1, 2):
        out, buffers = fn(params, buffers, jnp.ones(2))
        assert out.tolist() == [2 * count + 1] * 2
    assert model.count == 0 and model.table is None and not hasattr(model, "length")


def initialise(model, x):
    if not model.steps:
        model.total.copy_(x)
        model.steps = 1


WRITES = {
    "argument": lambda model, x: x.mul_(2),
    "argument's view": lambda model, x: x[0].zero_(),
    "counter": lambda model, x: setattr(model, "steps", model.steps + 1),
    "flag": initialise,
    "list": lambda model, x: model.seen.append(1),
    "result": lambda model, x: setattr(model, "loss", x.sum()),
    "plain tensor": lambda model, x: setattr(model, "plain", model.plain + 1),
    "plain tensor in place": lambda model, x: model.plain.add_(1),
    "plain tensor by the input": lambda model, x: model.plain.add_(x.detach()),
    "plain tensor's view": lambda model, x: model.plain[:1].add_(1),
    "parameter's data": lambda model, x: model.weight.data.mul_(2),
    "parameter's new data": lambda model, x: setattr(model.weight, "data", model.weight * 2),
    "new parameter": lambda model, x: setattr(model, "weight", nn.Parameter(model.weight * 2)),
    "new buffer": lambda model, x: model.register_buffer("last", x.detach()),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_would_be_dropped_is_refused(write):
    class Writer(nn.Linear):
        def forward(self, x):
            WRITES[write](self, x)
            return super().forward(x) + self.plain + self.total

    model = Writer(2, 2)
    model.steps, model.seen, model.plain = 0, [], torch.zeros(2)
    model.register_buffer("total", torch.zeros(2))
    with pytest.raises(torch2xla.Error, match="would drop"):
        torch2xla.to_jax(model, (torch.ones(2),))
    assert (model.steps, model.seen, model.plain.tolist()) == (0, [], [0, 0])


def test_a_write_to_an_arguments_dict_is_refused():
    model = Fn(lambda _, x, state: (state.update(last=x * 2), x + 1)[1])
    with pytest.raises(torch2xla.Error, match="list or dict"):
        torch2xla.to_jax(model, (torch.ones(2), {"last": torch.ones(2)}))


@pytest.mark.parametrize("kernel", [3, 17])
def test_a_pooling_window_of_minus_infinity_has_torchs_gradient(kernel):
    pool, x = nn.MaxPool2d(kernel, 2, kernel // 2), torch.full((1, 1, 5, 5), -torch.inf)
    x[0, 0, 4, 4] = 1 if kernel == 3 else -torch.inf
    fn, params, buffers = torch2xla.to_jax(pool, (x,))
    actual = jax.grad(lambda x: fn(params, buffers, x)[0].sum())(array(x))
    assert_close(actual, torch.autograd.grad(pool(x.requires_grad_()).sum(), x)[0])


def test_dropout_follows_rng_key_and_needs_one():
    model, x = nn.Sequential(nn.Dropout(0.25)), jnp.ones(4000)
    fn, *state = torch2xla.to_jax(model, (torch.ones(4000),))
    a, b, c = (fn(*state, x, rng_key=jax.random.key(seed))[0] for seed in (0, 0, 1))
    assert (a == b).all() and (a != c).any() and abs((a == 0).mean() - 0.25) < 0.03
    assert (fn(*state, x, rng_key=jax.random.PRNGKey(0))[0] == a).all()
    with pytest.raises(torch2xla.Error, match=r"(?s)no rng_key.*test_to_jax.py"):
        fn(*state, x)
    with pytest.raises(torch2xla.Error, match="one JAX key"):
        fn(*state, x, rng_key=0)


def test_vmap_gives_per_example_gradients():
    model, x = Fn(lambda linear, x: linear(x).tanh().sum()), torch.randn(3, 4)
    fn, params, buffers = torch2xla.to_jax(model, (x[0],))
    grads = jax.vmap(jax.grad(lambda p, x: fn(p, buffers, x)[0]), (None, 0))(params, array(x))
    expected = torch.stack([torch.autograd.grad(model(row), model.linear.weight)[0] for row in x])
    assert_close(grads["linear.weight"], expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_inputs(axis_type):
    model, x = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 3), nn.Flatten()), ids(8, 5)
    fn, params, buffers = torch2xla.to_jax(model, (x,))
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    split = jax.device_put(array(x), NamedSharding(mesh, P("data")))
    params = jax.device_put(params, NamedSharding(mesh, P()))
    out, _ = jax.jit(fn)(params, buffers, split)
    assert out.addressable_shards[0].data.shape == (2, 15)
    assert_close(out, model(x))
    with jax.set_mesh(mesh):
        grads = jax.jit(jax.grad(lambda p, x: fn(p, buffers, x)[0].sum()))(params, split)
    assert_close(grads["0.weight"], torch.autograd.grad(model(x).sum(), model[0].weight)[0])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -3 * grad


def without_grad(linear, x):
    with torch.no_grad():
        scale = linear(x).exp()
    return linear(x) * scale


def straight_through(linear, x):
    y = linear(x) * 1
    with torch.no_grad():
        y.round_()
    return y * y


def hooked(linear, x):
    y = linear(x)
    y.register_hook(lambda grad: grad * 2)
    return y.tanh()


@pytest.mark.parametrize(
    "function",
    [
        lambda linear, x: linear(x) * linear(x).detach(),
        lambda linear, x: linear(x) * linear(x).data,
        lambda linear, x: Reversed.apply(linear(x)).sigmoid(),
        lambda linear, x: torch.cond(x.sum() > 0, lambda x: linear(x), lambda x: -linear(x), (x,)),
        lambda linear, x: torch.linalg.inv(linear.weight + 3 * torch.eye(4)) @ x.T,
        without_grad,
        straight_through,
        hooked,
    ],
)
def test_gradients_are_torchs_however_the_model_steers_them(function):
    model, x = Fn(function), torch.randn(3, 4)
    assert gradient_error(model, *torch2xla.to_jax(model, (x,)), (x,)) < 1e-4


def test_a_custom_op_has_its_own_gradient_formula_or_else_its_converters(monkeypatch):
    @torch.library.custom_op("interop_tests::tripled", mutates_args=())
    def tripled(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    def slope():
        fn, *state = torch2xla.to_jax(Fn(lambda _, x: tripled(x)), (torch.ones(()),))
        return jax.grad(lambda x: fn(*state, x)[0])(jnp.ones(()))

    monkeypatch.setattr(TABLE, "custom", {})
    tripled.register_fake(lambda x: torch.empty_like(x))
    torch2xla.register_converter(tripled)(lambda ctx, x: 3 * x)
    assert slope() == 3
    tripled.register_autograd(lambda ctx, grad: grad * 5)
    assert slope() == 5


def test_second_derivatives_are_right_or_refused():
    x = torch.randn(4)

    def hessian(function):
        model = Fn(function)
        fn, *state = torch2xla.to_jax(model, (x,))
        actual = jax.jacrev(jax.grad(lambda x: fn(*state, x)[0].sum()))(array(x))
        return actual, torch.autograd.functional.hessian(lambda x: model(x).sum(), x)

    assert_close(*hessian(lambda linear, x: linear(x).tanh()))
    with pytest.raises(torch2xla.Error, match="no second derivative"):
        hessian(without_grad)


def test_a_parameter_that_a_closure_holds_is_still_an_input():
    model, x = Fn(None), torch.randn(3, 4)
    weight = model.linear.weight
    model.function = lambda _, x: x @ weight
    assert gradient_error(model, *torch2xla.to_jax(model, (x,)), (x,)) < 1e-5


def test_an_lstm_stays_a_loop():
    model, x = nn.LSTM(4, 3, 2), torch.randn(6, 2, 4)
    fn, params, buffers = torch2xla.to_jax(model, (x,))
    assert "scan" in str(jax.make_jaxpr(fn)(params, buffers, array(x)))
    assert gradient_error(model, fn, params, buffers, (x,), lambda out: out[0]) < 1e-4


def test_weights_cast_to_bfloat16_and_a_compiled_model():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    fn, params, buffers = torch2xla.to_jax(torch.compile(model, backend="xla_jax"), (x,))
    params = {name: params[name].astype(jnp.bfloat16) for name in ("weight", "bias")}
    out, _ = fn(params, buffers, array(x).astype(jnp.bfloat16))
    assert out.dtype == jnp.bfloat16
    assert_close(out.astype(np.float32), model(x), 0.03)


def test_a_bad_index_spoils_results_and_gradients_and_updates_nothing():
    model = nn.Sequential(nn.Embedding(5, 2), nn.BatchNorm1d(2))
    fn, params, buffers = torch2xla.to_jax(model, (torch.tensor([0, 1]),))
    bad = jnp.array([0, 5])
    out, after = fn(params, buffers, bad)
    assert jnp.isnan(out).all() and after["1.num_batches_tracked"] == 0
    assert jnp.isnan(jax.grad(lambda p: fn(p, buffers, bad)[0].sum())(params)["1.bias"]).all()
    outs = jax.vmap(lambda x: fn(params, buffers, x)[0])(jnp.stack([bad, bad % 4]))
    assert jnp.isnan(outs).any((1, 2)).tolist() == [True, False]
    with pytest.raises(torch2xla.Error, match="do not fit int32"):
        fn(params, buffers, np.array([0, 2**32]))


@torch.library.custom_op("interop_tests::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x + 1


unknown.register_fake(lambda x: torch.empty_like(x))


@pytest.mark.parametrize(
    ("function", "cause", "line"),
    [
        (lambda _, x: unknown(x), "interop_tests.unknown.default has no XLA converter", "unknown"),
        (lambda _, x: x if x.sum() > 0 else -x, "data-dependent", "x.sum"),
        (lambda _, x: x[x > 0], "depends on its data", r"x\[x > 0"),
        (lambda _, x: x * x.sum().item(), "depends on its data", "item"),
        (lambda linear, x: linear(x.T), "failed on these arguments", "x.T"),
    ],
)
def test_what_jax_cannot_run_names_the_cause_and_the_line(function, cause, line):
    model = Fn(function)
    with pytest.raises(torch2xla.Error, match=rf"(?s){cause}.*test_to_jax.py:\d+.*{line}"):
        torch2xla.to_jax(model, (torch.randn(3, 4),))
    assert type(model.linear.weight) is nn.Parameter


def test_wrong_names_and_shapes_are_named():
    fn, params, buffers = torch2xla.to_jax(nn.Linear(4, 2), (torch.ones(4),))
    x = jnp.ones(4)
    for wrong, message in [
        ({"weight": params["weight"]}, "lacks 'bias'"),
        ({"weight": params["weight"], "bais": params["bias"]}, "'bais'.*Did you mean 'bias'"),
        ({**params, "weight": params["weight"].T}, r"\(4, 2\).*\(2, 4\)"),
    ]:
        with pytest.raises(torch2xla.Error, match=rf"(?s){message}.*test_to_jax.py"):
            jax.jit(fn)(wrong, buffers, x)
    with pytest.raises(torch2xla.Error, match=r"(?s)failed on these arguments.*test_to_jax.py"):
        fn(params, buffers, jnp.ones(5))


def test_a_forward_that_changes_a_parameter_is_refused():
    model = nn.Embedding(5, 2, max_norm=0.1)
    with pytest.raises(torch2xla.Error, match="changes the parameter weight"):
        torch2xla.to_jax(model, (torch.tensor([0]),))


def test_profiles_show_module_paths():
    model = nn.Sequential(nn.Identity(), Fn(lambda linear, x: linear(x)))
    fn, *state = torch2xla.to_jax(model, (torch.ones(2, 4),))
    assert "1.linear/" in jax.jit(fn).lower(*state, jnp.ones((2, 4))).compile().as_text()


@pytest.mark.slow
def test_flax_is_imported_only_when_needed():
    code = "import sys; from torch2xla import to_jax, from_jax; assert 'flax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
