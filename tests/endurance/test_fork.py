"""XLA's threads do not survive a fork."""

import multiprocessing

import jax
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

import torch2xla
from tests.helpers import compile_strict, on_xla
from tests.training.loops import Twins, adamw, batches, mlp

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

# Long enough for any machine, so that only a hang reaches it.
PATIENCE = 900


def in_forked_child(work, threads=1):
    """What work() returns there, as a list, or the message of the torch2xla.Error it raises."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        torch.set_num_threads(threads)
        try:
            theirs.send(work().tolist())
        except torch2xla.Error as error:
            theirs.send(str(error))

    process = context.Process(target=child)
    process.start()
    theirs.close()
    try:
        assert ours.poll(PATIENCE), "the child hangs"
        return ours.recv()
    finally:
        process.kill()
        process.join()


def test_data_loader_workers_after_compiling():
    twins, [(x, y)] = Twins(mlp(), adamw), batches(1, 24)
    twins.run(batches(3))
    scale = torch2xla.wrap(lambda x: x * 2)
    with on_xla():
        scale(x[:8])

    def collate(rows):
        x, y = default_collate(rows)
        return scale(x), y

    loader = DataLoader(
        TensorDataset(x, y), 8, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
    )
    for _ in range(2):
        twins.run(loader)
    assert torch.equal(torch.cat([rows for rows, _ in loader]), x * 2)


def test_a_compiled_model_gives_the_right_answer_or_a_clear_error():
    model, x = torch.nn.Linear(256, 256).requires_grad_(False), torch.randn(256, 256)
    lenient, strict = torch2xla.wrap(model), compile_strict(model)
    with on_xla():
        lenient(x), strict(x)
    for work in (lambda: lenient(x), lambda: torch2xla.wrap(model)(x)):
        torch.testing.assert_close(torch.tensor(in_forked_child(work)), model(x))
    assert '"spawn"' in in_forked_child(lambda: strict(x))
    assert '"spawn"' in in_forked_child(lambda: lenient(x), threads=2)


def test_values_on_a_device_cannot_be_fetched():
    twins, [batch] = Twins(mlp(), adamw, options={"device": jax.devices("cpu")[1]}), batches(1)
    twins.step(*batch)
    assert '"spawn"' in in_forked_child(lambda: twins.step(*batch))
    assert '"spawn"' in in_forked_child(lambda: twins.models[0](batch[0]))
