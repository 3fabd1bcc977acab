"""Weights are held once and never stale, and nothing points at freed memory."""

import copy
import gc
import tempfile
import weakref

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from tests.helpers import compile_strict, on_xla
from torch2xla._compat import _torch
from torch2xla.runtime import memory

STATE = 4096


def misaligned(tensor):
    """A copy that is alone in a storage at an odd address, in a checkpoint's mapped memory."""
    with tempfile.NamedTemporaryFile() as file:
        save_file({"a": torch.zeros(1), "b": tensor.detach()}, file.name)
        result = load_file(file.name)["b"]
    assert result.data_ptr() % memory.ALIGNMENT
    return result


def linear(aligned=True):
    model = nn.Linear(16, 16)
    if not aligned:
        model.weight = nn.Parameter(misaligned(model.weight))
    return model


def matches(compiled, model):
    x = torch.randn(2, 16, dtype=model.weight.dtype)
    with torch.no_grad(), on_xla():
        assert_close(compiled(x), model(x))


def churn():
    """Overwrites whatever memory has just been freed."""
    gc.collect(0)
    return [torch.full((size,), -1.0) for size in (256, STATE) for _ in range(32)]


def optimizer_step(model):
    model(torch.ones(16)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def free_and_refill(model):
    model.weight.data = model.weight.detach().clone()
    storage = model.weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(model.weight.nbytes)
    model.weight.data.normal_()


EDITS = {
    "data_in_place": lambda m: m.weight.data.mul_(2),
    "numpy": lambda m: m.weight.detach().numpy().fill(0.5),
    "load_state_dict": lambda m: m.load_state_dict(linear().state_dict()),
    "assign": lambda m: m.load_state_dict(linear().state_dict(), assign=True),
    "optimizer": optimizer_step,
    "new_data": lambda m: setattr(m.weight, "data", torch.randn(16, 16)),
    "transposed_data": lambda m: setattr(m.weight, "data", m.weight.data.t()),
    "new_parameter": lambda m: setattr(m, "weight", nn.Parameter(torch.randn(16, 16))),
    "share_memory": lambda m: m.share_memory().weight.data.add_(1),
    "resized_storage": free_and_refill,
    "dtype": lambda m: m.double(),
}


@pytest.mark.parametrize("aligned", [True, False])
def test_weights_are_never_stale(aligned, subtests):
    for name, edit in EDITS.items():
        with subtests.test(name):
            model = linear(aligned)
            compiled = compile_strict(model)
            matches(compiled, model)
            edit(model)
            churn()
            matches(compiled, model)


def test_models_that_share_a_graph_keep_their_own_weights():
    models = [linear(), linear(aligned=False), linear()]
    for model in models * 2:
        matches(compile_strict(model), model)


def test_a_new_input_at_a_reused_address_is_read_afresh():
    compiled = compile_strict(lambda x: x + 1)
    with on_xla():
        results = [compiled(torch.full((64,), float(n))) for n in range(8)]
    assert [r.unique().item() for r in results] == list(range(1, 9))


def test_an_input_may_be_overwritten_as_soon_as_the_call_returns():
    compiled, x = compile_strict(lambda x: (x @ x) @ x), torch.empty(256, 256)
    for _ in range(5):
        with on_xla():
            y = compiled(x.fill_(1))
        x.zero_()
        assert y.eq(256**2).all()


def test_xla_reads_a_from_pretrained_weight_at_its_own_address(tmp_path, monkeypatch):
    from transformers import BertConfig, BertModel

    sizes = dict(hidden_size=8, num_attention_heads=2, intermediate_size=12, vocab_size=21)
    BertModel(BertConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    model, ids = BertModel.from_pretrained(tmp_path), torch.tensor([[1, 2, 3]])
    assert any(p.data_ptr() % 64 for p in model.parameters()), "the test needs misaligned weights"

    from jax.stages import Compiled

    read, call = set(), Compiled.__call__

    def spy(self, *arrays):
        read.update(array.unsafe_buffer_pointer() for array in arrays)
        return call(self, *arrays)

    monkeypatch.setattr(Compiled, "__call__", spy)
    with torch.no_grad(), on_xla():
        expected = model(ids).pooler_output
        assert_close(compile_strict(model)(ids).pooler_output, expected)
    assert {p.data_ptr() for p in model.parameters()} <= read


def test_a_misaligned_parameter_moves_once_with_its_ties_and_views():
    model = linear(aligned=False)
    weight, row, saved = model.weight, model.weight.data[3], model.state_dict()["weight"]
    version, compiled = weight._version, compile_strict(model)
    matches(compiled, model)
    address = weight.data_ptr()
    assert model.weight is weight and weight._version == version
    # Older torch cannot move a storage under its views, so there the weight is copied per call.
    assert (address % memory.ALIGNMENT == 0) == _torch.CAN_SWAP_STORAGE
    row.fill_(2)
    assert weight[3].eq(2).all() and saved[3].eq(2).all()
    matches(compiled, model)
    assert weight.data_ptr() == address


def test_parameters_in_one_flat_buffer_stay_in_it():
    model, flat = linear(), torch.randn(300)
    model.weight.data, model.bias.data = flat[1:257].view(16, 16), flat[259:275]
    compiled = compile_strict(model)
    matches(compiled, model)
    flat.fill_(0.25)
    assert model.weight.eq(0.25).all() and model.bias.eq(0.25).all()
    matches(compiled, model)


def test_shared_memory_is_never_moved():
    model = linear()
    model.weight = nn.Parameter(torch.randn(257).share_memory_()[1:].view(16, 16))
    address, compiled = model.weight.data_ptr(), compile_strict(model)
    for _ in range(2):
        matches(compiled, model)
        model.weight.data.mul_(2)
    assert model.weight.is_shared() and model.weight.data_ptr() == address


def test_a_misaligned_input_keeps_its_link_to_numpy():
    x, compiled = misaligned(torch.zeros(8)), compile_strict(lambda x: x + 1)
    array = x.numpy()
    for n in range(3):
        array[:] = n
        with on_xla():
            assert compiled(x).eq(n + 1).all()


VIEWS = {
    "numpy": lambda t: t.detach().numpy(),
    "dlpack": lambda t: np.from_dlpack(t.detach()),
    "torch_dlpack": lambda t: torch.from_dlpack(t.detach()),
    "slice": lambda t: t.detach()[:],
}


@pytest.mark.parametrize("kind", VIEWS)
def test_an_earlier_view_of_a_parameter_still_reaches_it_and_outlives_it(kind):
    model = linear(aligned=False)
    view, compiled = VIEWS[kind](model.weight), compile_strict(model)
    matches(compiled, model)
    churn()
    view[:] = 2
    assert model.weight.eq(2).all()
    matches(compiled, model)
    del model, compiled
    gc.collect()
    churn()
    assert torch.as_tensor(view).eq(2).all()


def odd_array(count, memory_of=np.zeros):
    raw = memory_of(count + 32, np.float32)
    start = (-raw.ctypes.data % 64) // 4 + 4
    return raw[start : start + count]


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("lender", ["numpy", "buffer", "dlpack", "memmap"])
def test_a_parameter_in_lent_memory_follows_its_lender(lender, is_remote, tmp_path):
    def mapped(count, dtype):
        np.zeros(count, dtype).tofile(tmp_path / "raw")
        return np.memmap(tmp_path / "raw", dtype, mode="c")

    array = odd_array(16 * 2048, mapped if lender == "memmap" else np.zeros)
    borrow = {
        "buffer": lambda a: torch.frombuffer(a, dtype=torch.float32),
        "dlpack": torch.from_dlpack,
    }
    model = linear()
    model.weight, model.bias = (
        nn.Parameter(borrow.get(lender, torch.from_numpy)(array).view(-1, 16)),
        None,
    )
    compiled = compile_strict(model, device=jax.devices("cpu")[is_remote])
    for value in (1, 2):
        array[:] = value
        with torch.no_grad(), on_xla():
            assert compiled(torch.ones(16)).eq(16 * value).all()


def test_a_large_parameter_that_cannot_move_is_reported():
    weight = nn.Parameter(torch.from_numpy(odd_array(2**18)))
    with on_xla(), pytest.warns(UserWarning, match="read whole at each call"):
        compile_strict(lambda x: x + weight)(torch.ones(()))


def increment(state):
    state.add_(1)


@pytest.mark.parametrize("taken_after", [0, 3])
@pytest.mark.parametrize("kind", [*VIEWS, "own_dlpack", "storage"])
def test_a_view_of_state_sees_every_update_and_outlives_it(kind, taken_after):
    take = {**VIEWS, "own_dlpack": np.from_dlpack, "storage": torch.Tensor.untyped_storage}[kind]
    state, step = torch.zeros(STATE), compile_strict(increment)
    with on_xla():
        for call in range(6):
            if call == taken_after:
                view = take(state)
            step(state)
    del state
    churn()
    values = torch.empty(0).set_(view) if kind == "storage" else torch.as_tensor(view)
    assert values.eq(6).all()


def test_state_from_numpy_or_in_shared_memory_is_written_where_it_is():
    array, shared = np.zeros(STATE, np.float32), torch.zeros(STATE).share_memory_()
    step = compile_strict(increment)
    for state in (torch.from_numpy(array), shared):
        with on_xla():
            for _ in range(4):
                step(state)
    assert (array == 4).all() and shared.eq(4).all() and shared.is_shared()


def test_state_settles_in_one_buffer_and_stays_an_ordinary_tensor(tmp_path):
    state, step, addresses = torch.zeros(STATE), compile_strict(increment), []
    with on_xla():
        for _ in range(5):
            step(state)
            addresses.append(state.data_ptr())
        assert len(set(addresses[2:])) == 1
        state.mul_(2)
        step(state)
        torch.save(state, tmp_path / "state.pt")
        twin = copy.deepcopy(state)
        step(twin)
        step(state.share_memory_())
        step(state)
    assert torch.load(tmp_path / "state.pt").eq(11).all()
    assert twin.eq(12).all() and state.eq(13).all()


@pytest.mark.parametrize("size", [4, STATE])
@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_autograd_notices_a_write_by_xla(size, earlier_calls):
    state, step = torch.ones(size), compile_strict(increment)
    for _ in range(earlier_calls):
        step(state)
    loss = (torch.ones(size, requires_grad=True) * state).sum()
    with on_xla():
        step(state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_result_outlives_its_program_and_later_calls():
    compiled = compile_strict(lambda x: x * 2)
    with on_xla():
        first = compiled(torch.ones(STATE)).numpy()
        compiled(torch.zeros(STATE))
    del compiled
    torch.compiler.reset()
    churn()
    assert (first == 2).all()


@pytest.mark.parametrize("grad", [False, True])
def test_nothing_keeps_a_dropped_model_or_input_alive(grad):
    compiled = compile_strict(lambda model, x: model(x).sin())
    model, x = linear(), torch.randn(2, 16)
    with on_xla(), torch.set_grad_enabled(grad):
        y = compiled(model, x)
        if grad:
            y.sum().backward()
    storages = [weakref.ref(t.untyped_storage()) for t in (model.weight, x, y)]
    del model, x, y
    gc.collect()
    assert [storage() for storage in storages] == [None] * 3
