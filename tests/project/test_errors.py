"""Bad input gets a short message: the cause, the user's line and what to do."""

import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import compile_strict, on_xla
from torch2xla.errors import FallbackWarning, user_line


def assert_helpful(error, cause, code):
    message = str(error)
    assert cause in message and __file__ in message and code in message, message
    assert len(message.splitlines()) <= 4, message


LOOKUPS = {
    "embedding": lambda table, ids: nn.functional.embedding(ids, table),
    "index": lambda table, ids: table[ids],
    "index_select": lambda table, ids: table.index_select(0, ids),
    "gather": lambda table, ids: table.gather(0, ids[:, None]),
    "index_put": lambda table, ids: table.index_put((ids,), torch.tensor(1.0)),
    "scatter": lambda table, ids: table.scatter(0, ids[:, None], 1.0),
    "cross_entropy": lambda table, ids: nn.functional.cross_entropy(table.t()[:2], ids),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bad_index_raises_as_in_eager_and_the_next_call_works(name):
    fn, table = LOOKUPS[name], torch.randn(5, 3)
    compiled = compile_strict(fn)
    for bad in (5, -6, 2**32):
        ids = torch.tensor([0, bad])
        with pytest.raises((IndexError, RuntimeError)) as expected:
            fn(table, ids)
        with pytest.raises(expected.type) as caught:
            compiled(table, ids)
        assert_helpful(caught.value, "out of", f'"{name}": lambda')
    with on_xla():
        assert_close(compiled(table, torch.tensor([4, 0])), fn(table, torch.tensor([4, 0])))


@pytest.mark.parametrize("behind_a_matmul", [False, True])
@pytest.mark.parametrize("size", [4, 4096])
def test_a_call_that_raises_writes_no_state(size, behind_a_matmul):
    def fn(state, steps, ids):
        state.add_(1)
        steps.add_(1)
        ids = (ids.float() @ torch.eye(2)).long() if behind_a_matmul else ids
        return state[ids]

    compiled, state, steps = compile_strict(fn), torch.zeros(size), torch.tensor(0)
    with on_xla():
        for done in range(4):
            with pytest.raises(IndexError):
                compiled(state, steps, torch.tensor([0, size]))
            assert state.eq(done).all() and steps == done
            assert compiled(state, steps, torch.tensor([0, -1])).eq(done + 1).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stritc": True}, "Did you mean 'strict'?"),
        ({"triton.cudagraphs": True}, "The options are strict, new_shapes, device, freeze"),
        ({"strict": "no"}, "True or False"),
        ({"new_shapes": "never"}, '"auto", "compile" or "torch"'),
        ({"device": "gpu0"}, "jax.Device"),
        ({"shardings": "fsdp"}, "mesh="),
        ({"mesh": 8}, "jax.sharding.Mesh"),
        ({"cache_dir": 3}, "a folder, or False"),
        ({"cache_dir": ""}, "a folder, or False"),
        ({"xla_options": "--fast"}, "a dict"),
    ],
)
def test_a_bad_option(options, cause):
    compiled = torch.compile(lambda x: x + 1, backend="xla_jax", options=options)
    with pytest.raises(torch2xla.Error) as caught:
        compiled(torch.ones(2))
    assert_helpful(caught.value, cause, "compiled(torch.ones(2))")
    assert len(caught.traceback) <= 4


def test_the_modes_of_torch_compile_are_taken():
    with on_xla():
        compiled = torch.compile(lambda x: x + 1, backend="xla_jax", mode="reduce-overhead")
        assert compiled(torch.ones(2)).eq(2).all()
    with pytest.raises(torch2xla.Error, match="Unknown mode 'fastest'"):
        torch.compile(lambda x: x + 2, backend="xla_jax", mode="fastest")(torch.ones(2))


def test_a_failed_xla_compile():
    compiled = compile_strict(lambda x: x + 1, xla_options={"xla_no_such_option": True})
    with pytest.raises(torch2xla.Error) as caught:
        compiled(torch.ones(2))
    assert_helpful(caught.value, "xla_no_such_option", "lambda x: x + 1")
    assert "Check xla_options" in str(caught.value)


def test_xla_options_reach_the_compiler_for_these_programs_alone(tmp_path):
    with on_xla():
        compile_strict(lambda x: x + 1, xla_options={"xla_dump_to": str(tmp_path)})(torch.ones(2))
        dumped = set(tmp_path.iterdir())
        compile_strict(lambda x: x + 2)(torch.ones(2))
    assert dumped and set(tmp_path.iterdir()) == dumped


def test_a_sparse_tensor_made_in_the_graph():
    def fn(x):
        return torch.sparse.mm((x * 2).to_sparse(), x) + 1

    x = torch.eye(3)
    with warnings.catch_warnings(action="ignore"):
        assert_close(torch.compile(fn, backend="xla_jax")(x), fn(x))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo itself breaks the graph there")
def test_a_quantized_tensor_made_in_the_graph():
    def fn(x):
        return torch.quantize_per_tensor(x * 2, 0.1, 0, torch.qint8).dequantize().sin()

    x = torch.eye(3)
    with pytest.warns(FallbackWarning, match="quantize_per_tensor"):
        assert_close(torch.compile(fn, backend="xla_jax")(x), fn(x))
    with pytest.raises(torch2xla.Error) as caught:
        compile_strict(fn)(x)
    assert_helpful(caught.value, "quantize_per_tensor", "return torch.quantize_per_tensor")


def test_a_sparse_gradient_under_strict():
    model = nn.Embedding(5, 3, sparse=True)
    with pytest.raises(torch2xla.Error) as caught:
        compile_strict(lambda ids: model(ids).sin())(torch.tensor([1])).sum().backward()
    assert_helpful(caught.value, "sparse=False", "model(ids).sin()")


def test_errors_cross_process_boundaries():
    with pytest.raises(torch2xla.Error) as caught:
        compile_strict(lambda x: x + 1, unknown=1)(torch.ones(2))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert type(copy) is caught.type and str(copy) == str(caught.value)


def test_generated_code_is_not_taken_for_the_users_line():
    generated = '  File "<string>", line 1, in <lambda>\n    helper(x)\n'
    assert user_line(generated).startswith(__file__)
    assert eval("lambda find: find()")(user_line).startswith(__file__)
