"""torch's own list of optimizers and their settings, through `train_step`."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.testing._internal.common_optimizers import optim_db

import torch2xla
from tests.helpers import on_xla
from tests.training.loops import Twins, assert_unchanged, snapshot

# Each with a word of its error.
REFUSED = {optim.LBFGS: "closure", optim.Adafactor: "values"}


def cases():
    """The last settings of every fourth optimizer are quick. `foreach` and `fused` take turns."""
    for index, info in enumerate(optim_db):
        samples = [s for s in info.optim_inputs_func("cpu") if not s.kwargs.get("capturable")]
        kernels = [None, *(k for k in ("foreach", "fused") if k in info.supported_impls)]
        for position, sample in enumerate(samples):
            is_quick = index % 4 == 0 and sample is samples[-1]
            kernel = kernels[position % len(kernels)]
            if any(isinstance(x, torch.Tensor) for x in sample.kwargs.values()):
                kernel = None  # eager's would need capturable=True
            settings = {**sample.kwargs, **({kernel: True} if kernel else {})}
            name = f"{info.name}-{sample.desc}-{kernel}"
            marks = [] if is_quick else [pytest.mark.slow]
            yield pytest.param(info, settings, torch.float32, id=name, marks=marks)
        for dtype in (torch.float64, torch.bfloat16, *[torch.complex64] * info.supports_complex):
            name = f"{info.name}-{dtype}"
            yield pytest.param(info, samples[-1].kwargs, dtype, id=name, marks=pytest.mark.slow)


def loss_fn(model, x):
    return sum((weight * x[: weight.shape[-1]] - 1).abs().square().mean() for weight in model)


def sparse_loss(model, x):
    return sum(nn.functional.embedding((x > 0).long(), w, sparse=True).sin().sum() for w in model)


@pytest.mark.parametrize(("info", "settings", "dtype"), list(cases()))
def test_it_follows_eager_under_its_schedulers(info, settings, dtype):
    kind, is_sparse = info.optim_cls, info.only_supports_sparse_grads
    shapes = [(3, 4), (5, 2) if kind is optim.Muon or is_sparse else (3,)]
    model = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)
    data = [(torch.randn(4).to(dtype),) for _ in range(7)]

    def make(model):
        return kind(model.parameters(), **copy.deepcopy(settings))

    if kind in REFUSED:
        before = snapshot(model, optimizer := make(model))
        with pytest.raises(torch2xla.Error, match=f"cannot trace {info.name}.*{REFUSED[kind]}"):
            torch2xla.train_step(model, optimizer, loss_fn)(*data[0])
        assert_unchanged(model, optimizer, before)
        return

    loss_of = sparse_loss if is_sparse else loss_fn
    twins = Twins(model, make, loss_of, {"strict": not is_sparse})
    if kind is optim.Muon or dtype == torch.bfloat16:
        twins.tolerances = {"rtol": 5e-2, "atol": 2e-2}
    schedulers = [start(o) for o in twins.optimizers for start in info.scheduler_inputs[0]]
    with pytest.warns(match="sparse") if is_sparse else on_xla():
        for batch in data:
            expected = loss_of(twins.models[1], *batch)
            expected.backward()
            twins.optimizers[1].step()
            twins.optimizers[1].zero_grad()
            twins.close(twins.step(*batch), expected)
            for scheduler in schedulers:
                scheduler.step(*[1.0] * isinstance(scheduler, ReduceLROnPlateau))
    twins.assert_same_state()
