import copy
import functools
import math
import warnings

import jax
import pytest
import torch
from torch import optim

import torch2xla
from tests.helpers import counted
from tests.training.loops import (
    EagerStep,
    Twins,
    adamw,
    assert_unchanged,
    batches,
    classify,
    mlp,
    sgd,
    snapshot,
)


def built(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        built(optim.SGD, lr=0.1),
        built(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
        built(optim.Adam, lr=0.01, weight_decay=0.01, amsgrad=True, foreach=True),
        built(optim.AdamW, lr=0.01, fused=True),
        built(optim.AdamW, lr=torch.tensor(0.01), maximize=True),
    ],
)
def test_twenty_steps_follow_eager_with_one_program(make_optimizer):
    grown = Twins(mlp(), make_optimizer, max_grad_norm=0.5).run(batches(20))
    assert (grown.xla_compiles, grown.xla_calls) == (1, 20)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        built(optim.SGD, lr=0.05, momentum=0.9, dampening=0.5),
        built(optim.RMSprop, lr=0.001, momentum=0.5, centered=True),
        *map(built, [optim.Adagrad, optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam]),
        *map(built, [optim.ASGD, optim.Rprop]),
    ],
)
def test_other_optimizers(make_optimizer):
    model = torch.nn.Linear(32, 3)
    assert Twins(model, make_optimizer).run(batches(8)).xla_compiles <= 2


def test_muon_which_looks_at_shapes():
    model = torch.nn.Sequential(*(torch.nn.Linear(*s, bias=False) for s in [(32, 8), (8, 3)]))
    twins = Twins(model, built(optim.Muon))
    twins.tolerances = {"rtol": 1e-2, "atol": 1e-3}  # it works in bfloat16
    assert twins.run(batches(3)).xla_compiles == 1


class Homemade(optim.Optimizer):
    """Has the habits of third-party code: .data, math, Python counts and a global norm."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.calls = 0

    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            norm = torch.stack([p.grad.norm() for p in group["params"]]).norm()
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=0, mean=torch.zeros(p.shape), last=torch.zeros_like(p.data))
                state["step"] += 1
                state["mean"].add_(p.grad.data / norm).mul_(0.9)
                change = state["mean"] + 0.1 * state["last"]
                state["last"] = p.grad.clone()
                p.data = p.data - group["lr"] / math.sqrt(state["step"] + self.calls) * change


def test_a_homemade_optimizer():
    twins = Twins(mlp(), built(Homemade))
    twins.run(batches(2))
    assert twins.run(batches(4)).xla_compiles == 0
    assert twins.optimizers[0].calls == 6


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_step_that_was_set_on_the_object_runs(is_scheduled):
    def project_after_each_step(model, optimizer):
        @functools.wraps(inner := optimizer.step)
        def step():
            inner()
            model[0].weight.data.clamp_(-0.1, 0.1)

        optimizer.step = step

    twins = Twins(mlp(), sgd, options={"strict": False})
    for pair in zip(twins.models, twins.optimizers, strict=True):
        if is_scheduled:
            optim.lr_scheduler.StepLR(pair[1], 1)
        project_after_each_step(*pair)
    with pytest.warns(torch2xla.FallbackWarning, match="step was replaced"):
        twins.run(batches(2))


def test_a_step_that_was_patched_on_the_class_runs(monkeypatch):
    twins = Twins(mlp(), sgd)

    @functools.wraps(inner := optim.SGD.step)
    def step(self):
        inner(self)
        self.param_groups[0]["params"][2].data.clamp_(-0.1, 0.1)

    monkeypatch.setattr(optim.SGD, "step", step)
    twins.run(batches(2))


class WithItsOwnSchedule(optim.SGD):
    def __init__(self, params):
        super().__init__(params, 0.1, momentum=0.5, foreach=True)
        self.schedule = optim.lr_scheduler.ExponentialLR(self, 0.5)

    def step(self):
        self.schedule.step()
        super().step()
        self.schedule.step()


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.slow
def test_a_step_that_steps_a_scheduler():
    assert Twins(mlp(), built(WithItsOwnSchedule)).run(batches(4)).xla_compiles <= 2


class ThroughTheModel(optim.SGD):
    """Clips, projects and averages by way of the model, and not of its parameter groups."""

    def __init__(self, model):
        super().__init__(model["student"].parameters(), 0.1)
        self.model = model

    @torch.no_grad()
    def step(self):
        student, teacher = self.model.values()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 0.1)
        super().step()
        student[1].weight.data.clamp_(-0.1, 0.1)
        teacher[1].weight.mul_(0.5).add_(student[1].weight, alpha=0.5)
        teacher[0].running_mean.copy_(student[0].running_mean)


@pytest.mark.parametrize("device", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_step_that_goes_through_the_model(device):
    def layers():
        return torch.nn.Sequential(torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 3))

    def loss_fn(model, x, y):
        return (model["student"](x) - model["teacher"](x)).square().mean()

    teacher = layers().eval().requires_grad_(False)
    model = torch.nn.ModuleDict({"student": layers(), "teacher": teacher})
    Twins(model, ThroughTheModel, loss_fn, {"device": jax.devices("cpu")[device]}).run(batches(3))
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("make_optimizer", [adamw, sgd])
def test_schedulers_need_no_new_program_and_do_not_warn(make_optimizer):
    twins = Twins(mlp(), make_optimizer)
    schedulers = [optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=12) for o in twins.optimizers]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.*")
        assert twins.run(batches(10), [s.step for s in schedulers]).xla_compiles == 1


def test_warm_up_from_zero_and_a_plateau():
    twins = Twins(mlp(), adamw)
    schedulers = [optim.lr_scheduler.LambdaLR(o, lambda n: min(n / 2, 1)) for o in twins.optimizers]
    assert twins.run(batches(5), [s.step for s in schedulers]).xla_compiles == 1


def test_groups_frozen_weights_and_later_changes():
    def grouped(model):
        first = {"params": model[0].parameters(), "weight_decay": 0.0, "lr": 0.02}
        return optim.AdamW([first, {"params": [model[2].weight]}], lr=0.005, weight_decay=0.3)

    model = mlp()
    model[0].bias.requires_grad_(False)
    model[2].bias.requires_grad_(False)
    twins = Twins(model, grouped)
    twins.run(batches(3))
    for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
        model.requires_grad_(True)
        optimizer.add_param_group({"params": [model[2].bias], "betas": (0.5, 0.6)})
        optimizer.param_groups[0]["weight_decay"] = 0.2
    assert twins.run(batches(3)).xla_compiles == 1


def test_a_checkpoint_resumes_in_plain_pytorch_and_loads_after_compiling(tmp_path):
    twins = Twins(mlp(), adamw)
    twins.run(batches(4))
    model, optimizer = twins.models[0], twins.optimizers[0]
    torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "checkpoint")
    twins.run(batches(2))

    plain = mlp()
    twins.models[1], twins.optimizers[1] = plain, adamw(plain)
    twins.eager = EagerStep(plain, twins.optimizers[1], classify)
    for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
        weights, state = torch.load(tmp_path / "checkpoint")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    assert twins.run(batches(4)).xla_compiles == 0


class WithATableOfItsOwn(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.sums = {}

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data -= self.sums.setdefault(p, torch.zeros_like(p)).add_(p.grad)


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.Adafactor, WithATableOfItsOwn])
def test_an_optimizer_that_cannot_be_traced(kind):
    model = mlp()
    optimizer = kind(model.parameters())
    before = snapshot(model, optimizer)
    with pytest.raises(torch2xla.Error, match=f"cannot trace {kind.__name__}"):
        torch2xla.train_step(model, optimizer, classify)(*batches(1)[0])
    assert_unchanged(model, optimizer, before)


def test_two_steps_may_share_a_model():
    model = mlp()
    reference = copy.deepcopy(model)
    pairs = [
        (
            torch2xla.train_step(model, adamw(model[i]), classify, strict=True),
            EagerStep(reference, adamw(reference[i]), classify),
        )
        for i in (0, 2)
    ]
    with counted() as grown:
        for batch in batches(3):
            for step, eager in pairs:
                reference.zero_grad()
                torch.testing.assert_close(step(*batch), eager(*batch))
    assert grown.xla_calls == 6
