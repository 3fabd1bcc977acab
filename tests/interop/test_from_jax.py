from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch

import torch2xla
from tests.helpers import assert_matches_eager, compile_strict, on_xla
from tests.interop.common import Fn, array, assert_close, gradient_error


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck(dtype):
    fn = torch2xla.from_jax(lambda x, w: (jnp.tanh(x @ w), jnp.abs(x).sum()))
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2, 3), (3, 2))]
    assert torch.autograd.gradcheck(fn, inputs)
    assert torch.autograd.gradgradcheck(fn, inputs)
    assert not jax.config.jax_enable_x64


def mixed(batch, scale, *, kind):
    y = batch["x"][batch["rows"]] * scale + jnp.ones(4)
    return {"y": getattr(jnp, kind)(y), "rest": [y.argmax(-1), None]}


def test_pytrees_and_constants_eagerly_and_compiled():
    fn = torch2xla.from_jax(mixed)
    x, rows = torch.randn(3, 4, requires_grad=True), torch.tensor([2, 0])

    def model(x, rows):
        return fn({"x": x * 2, "rows": rows}, 0.5, kind="sin")

    out = model(x, rows)
    torch.testing.assert_close(out["y"], (x[rows] + 1).sin())
    assert out["rest"][0].tolist() == x[rows].argmax(-1).tolist() and out["rest"][1] is None
    assert_matches_eager(model, x, rows, grad=True)
    for run in (model, compile_strict(model)):
        with pytest.raises(torch2xla.Error, match="fit int32"):
            run(x, torch.tensor([0, 2**32]))


def test_a_model_that_contains_it_is_one_xla_call_at_any_batch_size():
    fn = torch2xla.from_jax(lambda x: jnp.concatenate([jax.nn.gelu(x), x]))
    model = Fn(lambda linear, x: linear(fn(linear(x))))
    compiled = compile_strict(model)
    for rows in (2, 3, 4):
        x = torch.randn(rows, 4)
        with (
            on_xla() as grown,
            torch.compiler.set_stance("fail_on_recompile" if rows == 4 else "default"),
        ):
            out = compiled(x)
        assert grown.xla_calls == 1
        torch.testing.assert_close(out, model(x))


def test_a_function_that_needs_real_sizes_and_one_that_draws_numbers():
    rows = torch2xla.from_jax(lambda x: sum(x[i] for i in range(len(x))))
    noise = torch2xla.from_jax(lambda seed: jax.random.normal(jax.random.key(seed), (3,)))
    compiled = compile_strict(lambda x, seed: rows(x) + noise(seed), dynamic=True)
    for count in (2, 4):
        x = torch.randn(count, 3)
        with on_xla():
            out = compiled(x, torch.tensor(count))
        assert_close(array(x).sum(0) + jax.random.normal(jax.random.key(count), (3,)), out)


def test_two_functions_in_one_place_are_told_apart():
    compiled = compile_strict(lambda fn, x: fn(x))
    for offset in (1, 2):
        fn = torch2xla.from_jax(lambda x, offset=offset: x + offset)
        assert compiled(fn, torch.zeros(1)).item() == offset


def test_results_share_no_memory_and_any_layout_goes_in():
    constant = jnp.zeros(3)
    fn = torch2xla.from_jax(lambda x: (x, x, constant))
    for x in (torch.ones(4, 4), torch.ones(4, 4)[1:, ::2].T, torch.ones(2, dtype=torch.bfloat16)):
        a, b, c = fn(x)
        a += 1
        c += 1
        assert (x == 1).all() and (b == 1).all() and (a == 2).all() and (constant == 0).all()


def test_a_custom_vjp_is_used_and_survives_the_way_back_to_jax():
    doubled = jax.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), lambda _, grad: (2 * grad,))
    fn, x = torch2xla.from_jax(doubled), torch.randn(2, 4, requires_grad=True)
    assert (torch.autograd.grad(fn(x).sum(), x)[0] == 2).all()
    model = Fn(lambda linear, x: fn(linear(x)))
    assert gradient_error(model, *torch2xla.to_jax(model, (x,)), (x,)) < 1e-5


@pytest.mark.parametrize("prepare", [lambda fn: fn, partial(compile_strict, fullgraph=False)])
def test_a_failure_in_jax_names_its_line(prepare):
    fn = torch2xla.from_jax(lambda x: x if x.sum() > 0 else -x)
    with pytest.raises(
        torch2xla.Error, match=r"(?s)JAX function failed.*test_from_jax.py:\d+.*x.sum"
    ):
        prepare(lambda x: fn(x))(torch.ones(2))
